"""The benchmark's PyTorch side must compute what the kernel does."""

import pytest
import torch

from fusecache.bench.traffic import traffic
from fusecache.compiler.planning.sizes import draw_sizes, largest_tensor
from fusecache.frontend import load_specs
from fusecache.verify.pytorch.eager import traced
from fusecache.verify.trial import Trial

SPECS = {spec.name: spec for spec in load_specs("specs")}
NO_PEER = ("linear_recurrence", "histogram", "sort_by_magnitude", "sort_pairs", "ragged_attention")
NO_PEER += ("sums_of_squares",)  # with no tensor, PyTorch is run on the GPU
NO_PEER += ("linear_fp8_blocks", "moe_block", "moe_block_fp8")  # on a CPU it refuses these scales, sizes or ops
NO_PEER += ("linear_fp8",) if torch.__version__ < "2.13" else ()  # 2.11 has no scales by row on a CPU


@pytest.mark.parametrize("name", [name for name in SPECS if "dropout" not in name and name not in NO_PEER])
def test_a_traced_body_gives_the_reference_within_the_error_of_its_own_dtypes(name):
    spec = SPECS[name]
    case = spec.cases[-1]
    sizes = min(draw_sizes(case, {}, (4, 8, 16), 50), key=lambda sizes: abs(largest_tensor(case, sizes) - 2000))
    trial = Trial(spec, case, sizes, "cpu")
    function, inputs = traced(spec, case, sizes, trial.copy_of_inputs()), trial.copy_of_inputs()
    outputs = function(*(value for value in inputs.values() if isinstance(value, torch.Tensor)))
    results = inputs | {output.name: result for output, result in zip(spec.outputs, outputs)}
    for name, expected in trial.expected.items():
        assert results[name].float().isnan().equal(expected.value.isnan())
        error = (
            results[name].float() - expected.value
        ).nan_to_num().norm() / expected.value.double().nan_to_num().norm()
        assert error < 0.02, name


@pytest.mark.parametrize(
    ("name", "sizes", "read", "written"),
    [
        ("add_rmsnorm", {"...": 10, "hidden": 100}, 4200, 4000),
        ("silu_and_mul", {"...": 10, "d": 100}, 4000, 2000),
        ("qk_norm", {"tokens": 10, "q_heads": 4, "kv_heads": 1, "head_dim": 10}, 1040, 1000),
        ("kv_cache_write", {"tokens": 10, "heads": 2, "head_dim": 5, "pages": 99, "page_size": 16}, 480, 400),
    ],
)
def test_traffic_counts_only_what_a_call_touches(name, sizes, read, written):
    assert traffic(SPECS[name].cases[0], sizes) == (read, written)
