import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fusecache import CallError
from fusecache.compiler import pipeline
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.frontend import load_all
from fusecache.runtime.backend import Backend
from fusecache.runtime.library import Library
from fusecache.verify.in_memory import in_memory
from tests.support import DEVICE

from .support import HERE, Machine, emulated, new_namespace, rand


@functools.cache
def bundle(device):
    kernels, models = load_all(HERE / "fixtures" / "tower")
    arch = pipeline.native_arch() if device == "cuda" else None
    return in_memory([plan_kernel(spec) for spec in kernels], arch, models=models)._backend.bundle


@pytest.fixture
def library(path):
    if DEVICE == "cuda":
        return Library(Backend(bundle(DEVICE), native=path == "c"))
    return emulated(Machine(), path, bundle(DEVICE))


def new_weights():
    return {f"blocks.{i}.gain": rand(8) for i in range(3)} | {"calls": torch.zeros(1, dtype=torch.int64, device=DEVICE)}


def expected(weights, x, totals):
    totals = totals.clone()
    for i in range(3):
        gain = weights[f"blocks.{i}.gain"]
        totals[i] += x
        x = (x - x.amax(1, keepdim=True) - x.amin(0)) * (gain / gain.abs().amax()) * 0.5 + torch.arange(8).to(x)
    return x, x.sum(1) + len(x) + 1, totals


def assert_right(model, weights, x, totals, **options):
    wanted = expected(weights, x, totals)
    torch.testing.assert_close((*model(x, totals, **options), totals), wanted, atol=1e-4, rtol=1e-5)


def test_a_model_runs_at_any_size_and_layout_and_writes_its_inputs_and_its_state(library):
    model = library.tower.bind((weights := new_weights()) | {"unused": "ignored"})
    for rows in (1, 5, 100, 5):
        assert_right(model, weights, rand(rows, 8), rand(3, rows, 8))
    assert_right(model, weights, rand(8, 7).T, rand(7, 3, 9).transpose(0, 1)[..., 1:])
    assert weights["calls"].item() == 5 == weights["calls"]._version


def test_what_needs_only_weights_is_done_once_and_the_weights_are_kept_alive(library):
    weights = new_weights()
    copies = {name: tensor.clone() for name, tensor in weights.items()}
    model = library.tower.bind(weights)
    x, totals = rand(5, 8), rand(3, 5, 8)
    each = library.block.launches(x, totals[0], rand(8), rand(8))
    assert model.launches(x, totals) == each * 3 + library.counted.launches(x, copies["calls"], 1)
    del weights
    gc.collect()
    assert_right(model, copies, x, totals)


def test_a_repeat_call_runs_no_python_for_each_launch(library, path):
    model, x, totals = library.tower.bind(new_weights()), rand(5, 8), rand(3, 5, 8)
    model(x, totals)
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_name))
    try:
        model(x, totals)
    finally:
        sys.setprofile(None)
    assert ("launch_call" in called) == (path == "python")


def test_bind_names_every_weight_that_is_missing_or_wrong(library):
    weights = new_weights()
    weights["block.0.gain"] = weights.pop("blocks.0.gain")
    weights |= {"blocks.1.gain": rand(9), "blocks.2.gain": rand(8).half(), "calls": [0]}
    with pytest.raises(CallError) as refusal:
        library.tower.bind(weights)
    assert str(refusal.value).splitlines() == [
        "tower: 4 of 4 weights are missing or wrong:",
        "  blocks.0.gain: missing; expected f32[8]",
        "  blocks.1.gain: expected f32[8], got f32[9]",
        "  blocks.2.gain: expected f32[8], got f16[8]",
        "  calls: expected a PyTorch tensor, got list",
        "  hint: for 'blocks.0.gain', did you mean 'block.0.gain'?",
    ]
    with pytest.raises(CallError, match="pass its `state_dict"):
        library.tower.bind(torch.nn.Linear(1, 1))
    with pytest.raises(CallError, match="needs its weights first"):
        library.tower(rand(5, 8), rand(3, 5, 8))


def test_a_wrong_call_is_refused_before_anything_runs(library):
    model, totals = library.tower.bind(weights := new_weights()), rand(3, 5, 8)
    before = totals.clone()
    for arguments, options, message in [
        ((rand(4, 8), totals), {}, r"tower: argument 'totals': expected f32\[3, rows, 8\] with rows = 4"),
        ((rand(101, 8), rand(3, 101, 8)), {}, "expected rows <= 100, got rows = 101"),
        ((totals[1], totals), {}, "'totals' is written, and overlaps 'x'"),
        ((rand(5, 8), totals[:1].expand(3, 5, 8)), {}, "'totals' is written, and overlaps itself"),
        ((rand(5, 8, requires_grad=True), totals), {}, "requires a gradient"),
        ((rand(5, 8), totals), {"out": (rand(8, 5).T, None)}, "'y': expected a contiguous tensor"),
        ((rand(5, 8),), {}, "'totals' is missing"),
    ]:
        with pytest.raises(CallError, match=message):
            model(*arguments, **options)
    assert torch.equal(totals, before) and weights["calls"].item() == 0


def test_results_can_go_into_given_tensors(library):
    model, out = library.tower.bind(weights := new_weights()), (rand(5, 8), rand(5))
    x, totals = rand(5, 8), rand(3, 5, 8)
    wanted = expected(weights, x, totals)[:2]
    model(x, totals, out=out)
    torch.testing.assert_close(out, wanted, atol=1e-4, rtol=1e-5)


def test_a_model_says_what_it_needs(library):
    assert str(library.tower.weights["calls"]) == "i64[1]"
    assert library.tower.shape_of("totals", rows=7) == (3, 7, 8)
    with pytest.raises(CallError, match="needs the size of rows"):
        library.tower.shape_of("totals")


def test_a_library_with_a_model_still_preloads_and_registers_its_kernels(library):
    library.preload()
    assert hasattr(library.register_torch_ops(new_namespace()), "normalized")
    with pytest.raises(CallError, match="only kernels can be ops"):
        library.register_torch_ops(new_namespace(), ["tower"])


def test_torch_compile_runs_a_model_as_it_is(library):
    model = library.tower.bind(weights := new_weights())
    assert_right(torch.compile(lambda x, totals: model(x, totals), backend="eager"), weights, rand(5, 8), rand(3, 5, 8))


def test_a_model_takes_other_arrays():
    weights = {name: tensor.cpu() for name, tensor in new_weights().items()}
    model = emulated(Machine(), "python", bundle("cpu")).tower.bind(
        {name: one.numpy() for name, one in weights.items()}
    )
    x, totals = torch.randn(5, 8), torch.randn(3, 5, 8)
    wanted = expected(weights, x, totals)[0]
    np.testing.assert_allclose(model(x.numpy(), totals.numpy())[0], wanted, atol=1e-4)


@pytest.mark.gpu
def test_a_model_takes_cupy_arrays(library):
    cupy = pytest.importorskip("cupy")
    weights, x, totals = new_weights(), rand(5, 8), rand(3, 5, 8)
    wanted = expected(weights, x, totals)[0]
    model = library.tower.bind({name: cupy.asarray(one) for name, one in weights.items()})
    np.testing.assert_allclose(model(cupy.asarray(x), cupy.asarray(totals))[0].get(), wanted.cpu(), atol=1e-4)


@pytest.mark.gpu
def test_a_first_call_can_be_captured_in_the_callers_graph(library):
    model, x, totals = library.tower.bind(weights := new_weights()), rand(5, 8), rand(3, 5, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = model(x, totals)
    for _ in range(2):
        wanted = expected(weights, x.normal_(), totals)
        graph.replay()
        torch.testing.assert_close((*results, totals), wanted, atol=1e-4, rtol=1e-5)


def test_threads_call_one_model_on_their_own_streams(library):
    model = library.tower.bind(weights := new_weights())

    def serve(rows):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
            for _ in range(20 if DEVICE == "cuda" else 2):
                assert_right(model, weights, rand(rows, 8), rand(3, rows, 8))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, (5, 5, 64, 100)))
