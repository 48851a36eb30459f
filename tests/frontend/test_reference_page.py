"""Holds docs/language.md to the compiler's own tables."""

import re

from fusecache.frontend import limits, parse_specs
from fusecache.frontend.arguments import DTYPE_NAMES
from fusecache.frontend.ops import FUNCTIONS
from fusecache.frontend.toml.keys import KernelTable
from fusecache.ir.expr import LONGEST_INDEX
from fusecache.verify.reference.rule import DEFAULT_TOLERANCES
from tests.support import ROOT

PAGE = (ROOT / "docs" / "language.md").read_text(encoding="utf-8")


def table(first_heading):
    lines = PAGE[PAGE.index(f"\n| {first_heading} |") :].partition("\n\n")[0].strip().splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_ops():
    listed = [(name, group) for group, ops in table("group") for name in names(ops)]
    assert sorted(listed) == sorted((name, function.group) for name, function in FUNCTIONS.items())


def test_keys():
    assert {name for key, _ in table("key") for name in names(key)} == KernelTable.model_fields.keys()


def test_dtypes():
    assert {name for row in table("dtype") for cell in row for name in names(cell)} == DTYPE_NAMES.keys()


def test_tolerances():
    listed = {names(dtype)[0]: (float(rtol), float(atol)) for dtype, rtol, atol in table("output dtype")}
    assert listed == DEFAULT_TOLERANCES | {"bool": (0, 0)}


def test_limits():
    of_the_front_end = [value for name, value in vars(limits).items() if name.isupper()]
    assert [int(most) for _, most in table("what")] == [*of_the_front_end, LONGEST_INDEX]


def test_examples_build():
    examples = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
    assert examples and all(kernel.cases for example in examples for kernel in parse_specs(example))
