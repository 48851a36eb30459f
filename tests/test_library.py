"""The kernels of specs/. `fusecache check` runs every variant; these run each kernel's usual ones."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fusecache.bench.workloads import from_file
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import CONTIGUOUS, PLACEMENTS, dispatched, forced, guard_names
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.planning.records import RecordStore
from fusecache.compiler.planning.sizes import draw_sizes, largest_tensor
from fusecache.compiler.toolchain.compiler import Compiler
from fusecache.compiler.toolchain.cubin import resources
from fusecache.core.arch import Arch
from fusecache.frontend import parse_specs
from fusecache.kernels import headers
from fusecache.verify.in_memory import in_memory
from fusecache.verify.pytorch.gradients import compare_with_autograd
from fusecache.verify.trial import Trial
from tests.support import DEVICE, spec_text

HOPPER = Arch(9, 0)
SPECS = {spec.name: spec for spec in pipeline.load_specs("specs")}
RECORDS = RecordStore(Path("specs/tuning"), HOPPER)


@functools.cache
def plan_of(name):
    return plan_kernel(SPECS[name], RECORDS)


@functools.cache
def workloads():
    return list(from_file(Path("benchmarks/workloads.toml"), list(SPECS.values())))


def run_once(plan, case, sizes, placement):
    variant, choices = dispatched(case, guard_names(plan.spec, case.case, sizes, placement))
    arch = pipeline.native_arch() if DEVICE == "cuda" else None
    kernel = in_memory([forced(plan.spec, case, variant, choices)], arch)[plan.spec.name]
    return Trial(plan.spec, case.case, sizes, DEVICE).mismatch(kernel, placement)


@pytest.mark.parametrize("name", SPECS)
def test_a_kernel_is_right_and_tuned_and_fused(name):
    plan = plan_of(name)
    for case, pool, placement in (
        (plan.cases[0], (8, 16, 136), CONTIGUOUS),
        (plan.cases[-1], (3, 7, 131), PLACEMENTS[2]),
    ):
        fixed = case.variants[0].sizes if placement is CONTIGUOUS else {}
        sizes = min(draw_sizes(case.case, fixed, pool, 100), key=lambda s: abs(largest_tensor(case.case, s) - 20_000))
        assert run_once(plan, case, sizes, placement) == ""
    assert not plan.untuned(), "run `fusecache tune` on an H100"
    assert not pipeline.stale_records(RECORDS, [plan])
    for workload in (one for one in workloads() if one.spec.name == name):
        case = plan.cases[workload.case]
        _, choices = dispatched(case, guard_names(plan.spec, case.case, workload.sizes))
        assert len(choices) == (2 if re.search("per_tensor|column_sum|vectorsum|norm_backward", name) else 1)
        for choice in choices:
            assert resources(Compiler(HOPPER, headers()).compile(choice.code.source)).stack_bytes == 0


@pytest.mark.parametrize("name", [name for name, spec in SPECS.items() if spec.derives])
def test_derived_gradients_are_autograds_and_tuned(name):
    plans = [plan_kernel(kernel, RECORDS) for kernel in SPECS[name].derived]
    assert not any(plan.untuned() for plan in plans), "run `fusecache tune` on an H100"
    assert not pipeline.stale_records(RECORDS, plans)
    assert not compare_with_autograd(SPECS[name], plans[-1].spec).failures


def test_decoding_with_the_logsumexp_splits_the_keys_into_any_number_of_parts():
    (case,) = plan_kernel(spec := SPECS["attention"].derived[0]).cases
    sizes = {"b": 1, "heads": 32, "queries": 1, "kv_heads": 8, "keys": 8192}
    assert "keys split" in dispatched(case, guard_names(spec, case.case, sizes))[0].label
    assert run_once(plan_kernel(spec), case, sizes | {"heads": 2, "kv_heads": 1, "keys": 600}, CONTIGUOUS) == ""


@pytest.mark.parametrize(
    ("rows", "tile", "tuned"),
    [
        (16, "stream tile_m=16", True),
        (96, "tile_m=64 tile_n=128 stages=16 fitted", False),
        (128, "tile_m=64 tile_n=64 stages=16", False),
        (512, "tile_m=128 tile_n=256 stages=16 fitted", False),
        (2048, "tile_m=128 tile_n=256", False),
        (2049, "tile_m=128 tile_n=256", True),
    ],
)
def test_a_product_far_from_its_tuned_sizes_gets_a_tile_that_fills_the_gpu(rows, tile, tuned):
    case = plan_of("linear").cases[0]
    (choice,) = dispatched(case, guard_names(SPECS["linear"], case.case, {"...": rows, "k": 4096, "n": 4096}))[1]
    assert tile in choice.code.label and choice.tuned == tuned


@pytest.mark.parametrize(("rows", "tile"), [(16, "stream"), (512, "fitted"), (4096, "cluster=2")])
def test_so_does_a_specialised_product(rows, tile):
    class TallWinner(RecordStore):
        def get(self, key):
            return next(point.record for point in plan_of("linear").points if point.sizes["..."] == 4096)

    extra = 'specialize = { k = [4096], n = [4096] }\ntune = { "..." = [4096] }'
    (spec,) = parse_specs(spec_text(["x: bf16[..., k]", "w: bf16[n, k]"], ["y: bf16[..., n]"], "y = x @ w.T", extra))
    case = plan_kernel(spec, TallWinner(Path("specs/tuning"), HOPPER)).cases[0]
    variant, (choice,) = dispatched(case, guard_names(spec, case.case, {"...": rows, "k": 4096, "n": 4096}))
    assert variant.sizes and tile in choice.code.label and choice.tuned == (rows == 4096)


def test_sizes_to_check_at_count_what_lies_between_two_products():
    case = SPECS["llama_mlp"].cases[0]
    assert largest_tensor(case, {"...": 131072, "hidden": 1, "inner": 65536}) == 131072 * 65536


@pytest.mark.parametrize("arch", ["75", "80", "89", "100", "120"])
def test_other_chips_compile(arch):
    for name in ("silu_and_mul_fp8_per_group", "softmax"):
        case = plan_kernel(SPECS[name], arch=Arch.parse(arch)).cases[0]
        names = guard_names(SPECS[name], case.case, dict(zip(case.case.size_names, (100, 131072))))
        (choice,) = dispatched(case, names)[1]
        assert resources(Compiler(Arch.parse(arch), headers()).compile(choice.code.source)).registers > 8


SERVICE = """
import sys, torch, fusecache
compilers = lambda: {line.split()[-1] for line in open("/proc/self/maps") if "nvrtc" in line or "ptxjit" in line}
x, w = torch.randn(77, 4096, device="cuda").bfloat16(), torch.randn(4096, device="cuda").bfloat16()
wanted, before = torch.nn.functional.rms_norm(x.float(), (4096,), w.float(), 1e-6).bfloat16(), compilers()
torch.testing.assert_close(fusecache.load(sys.argv[1]).rmsnorm(x, w), wanted)
assert compilers() == before  # PyTorch itself may bring one
served = ("fusecache.core", "fusecache.runtime")
print(*(m for m in sys.modules if m.startswith(("pydantic", "fusecache.")) and not m.startswith(served)))
"""


@pytest.mark.gpu
def test_a_service_runs_a_tuned_bundle_with_no_compiler(tmp_path, monkeypatch):
    built = pipeline.build("specs", "native", tmp_path / "k.fcb", only=["rmsnorm"])
    monkeypatch.setenv("CUDA_DISABLE_PTX_JIT", "1")
    result = subprocess.run([sys.executable, "-c", SERVICE, built.path], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, ""), result.stderr


@pytest.mark.parametrize("path", sorted(Path("specs").glob("*.toml")), ids=str)
def test_each_file_stands_alone_and_is_in_the_docs(path):
    page = Path("docs/library.md").read_text()
    assert all(re.sub("_(static|per_.*)", "", spec.name) in page for spec in pipeline.load_specs(path))
