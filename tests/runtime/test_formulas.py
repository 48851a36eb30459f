import pytest

from fusecache.core.formula import OPERATORS, evaluate, walk, with_shared_parts

LONG = ["max", ["div", "a_dim_with_a_long_name", 3], ["mod", "another_dim_with_a_long_name", 7], ["abs", "third"]]
LONG += [["sub", "third", 1000 + number] for number in range(10)]


def test_a_shared_part_is_evaluated_once_and_again_when_any_of_its_names_changes(monkeypatch):
    calls = []
    monkeypatch.setitem(OPERATORS, "abs", lambda value: calls.append(value) or abs(value))
    formulas = [with_shared_parts(one) for one in (["add", LONG, LONG], ["if", "flag", LONG, "absent"])]
    for a, b, c, expected in ((30, 0, 1, 10), (0, 13, 1, 6), (0, 13, -9, 9), (30, 0, 1, 10)):
        names = {"a_dim_with_a_long_name": a, "another_dim_with_a_long_name": b, "third": c, "flag": True}
        assert [evaluate(formula, names) for formula in formulas] == [2 * expected, expected]
    assert calls == [1, 1, -9, 1]
    assert formulas[0] == ["add", LONG, LONG]


@pytest.mark.parametrize("function", [walk, evaluate], ids=["Python", "C"])
def test_both_walks_give_the_same_values_and_errors(function):
    names = {"n": -7, "zero": 0, "x": 1.5}
    for formula, expected in (
        (("add", ["div", "n", 2], ("mod", "n", "zero"), 2**70), 2**70 - 11),
        (["mul", "n", "x", ["add", 1, 2, True], 2], -84.0),
        (["if", ["lt", "x", 2.0], ["neg", "x"], "absent"], -1.5),
        (["if", "zero", "absent", ["all"]], True),
        (with_shared_parts(["max", *[["mul", "n", "n"]] * 99]), 49),
    ):
        assert repr(function(formula, names)) == repr(expected)
    deep = 1
    for _ in range(100_000):
        deep = ["neg", deep]
    for formula, error in (
        (["add", 1, "absent"], KeyError),
        (["unknown", 1], KeyError),
        (["floordiv", 1, "zero"], ZeroDivisionError),
        (["if", 1], IndexError),
        ([], IndexError),
        (["neg", None], TypeError),
        (deep, RecursionError),
    ):
        with pytest.raises(error):
            function(formula, names)
