import contextlib
import functools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner

import fusecache
from fusecache.cli import main
from fusecache.compiler import pipeline
from fusecache.compiler.planning.dispatch import dispatched, guard_names
from fusecache.compiler.planning.planner import plan_kernel
from fusecache.compiler.planning.records import Record, RecordStore
from fusecache.core.arch import Arch
from fusecache.frontend import parse_specs
from fusecache.kernels.gemm.tiles import TensorCoreScheduler
from fusecache.kernels.pointwise import PointwiseSchedule, PointwiseScheduler
from fusecache.kernels.schedule import Option
from fusecache.tuning import tuner
from fusecache.tuning.gpus import Workers
from fusecache.tuning.selection import acceptable, fewest
from fusecache.tuning.worker import Gpu, Worker, WorkerLost, measure_on_gpu
from fusecache.verify.trial import Trial
from tests.support import DEVICE, library_of, spec_text

from . import modelled_gpu

HOPPER = Arch(9, 0)
A, B, C = (PointwiseSchedule(unroll=unroll) for unroll in (1, 2, 3))


@pytest.fixture
def specs(tmp_path):
    text = spec_text(["x: f32[n]"], ["y: f32[n]"], "y = x * 2", "tune = { n = [1024, 33554432] }")
    (tmp_path / "k.toml").write_text(text)
    return tmp_path


def tuning(specs, measure=modelled_gpu.well_behaved, arch=HOPPER, **options):
    records = RecordStore(specs / "tuning", arch)
    plans = [plan_kernel(spec, RecordStore(None, arch)) for spec in pipeline.read_kernels(specs)]
    worker = functools.partial(Worker, measure, patience=60 if measure is measure_on_gpu else 2)
    return tuner.tune(tuner.missing_tasks(plans, records), records, "a GPU", jobs=2, worker=worker, **options)


def launch_of(specs, count):
    return fusecache.emulate(specs).k.launches(torch.empty(count))[0]


@pytest.mark.parametrize(
    ("body", "k", "n", "extra"),
    [
        ("x @ w", 77, 64, ""),
        ("x.flip(0) @ w", 64, 64, ""),
        ("x @ w", 77, 64, "batch_invariant = true"),
        ("x @ w", 64, 67, "schedule = { peel = false }"),
    ],
)
def test_a_product_off_the_fast_path_can_be_tuned(tmp_path, body, k, n, extra):
    pins = "" if extra else "schedule = { height = 64, width = 64, stages = 4, split = 1 }"  # fewer to compile
    tune = f"tune = {{ b = [2], m = [8], k = [{k}], n = [{n}] }}\n{extra}{pins}"
    text = spec_text(["x: f16[b, m, k]", "w: f16[b, k, n]"], ["y: f16[b, m, n]"], f"y = {body}", tune)
    (tmp_path / "k.toml").write_text(text)
    assert all(result.record and not result.problems for result in tuning(tmp_path))
    plan = plan_kernel(parse_specs(text)[0], RecordStore(tmp_path / "tuning", HOPPER))
    assert plan.points and not plan.untuned()
    call = plan.points[0]
    assert dispatched(plan.cases[0], guard_names(plan.spec, call.case, call.sizes))[0] is call.variant


def test_a_point_that_nothing_can_run_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(TensorCoreScheduler, "reads_in_place", lambda self, sizes: True)
    tune = "tune = { m = [8], k = [77], n = [64] }"
    (tmp_path / "k.toml").write_text(spec_text(["x: f16[m, k]", "w: f16[k, n]"], ["y: f16[m, n]"], "y = x @ w", tune))
    (result,) = tuning(tmp_path)
    assert result.record is None
    assert result.problems == ["k at m=8 k=77 n=64 could not be tuned: no schedule can run these sizes"]


def test_the_best_schedule_is_recorded_and_then_built(specs):
    with pytest.raises(fusecache.FusecacheError, match="no current tuning records for k"):
        fusecache.build(specs, "90", specs / "k.fcb", require_tuned=True)
    results = list(tuning(specs))
    assert [(r.record.microseconds, r.record.default_microseconds) for r in results] == [(8.5, 10)] * 2
    assert launch_of(specs, 4096).startswith("pointwise vector=4 unroll=4 threads=512 pdl evict")
    built = pipeline.build(specs, "90", specs / "k.fcb", require_tuned=True)
    assert (built.kernels[0].tuned_points, built.stale_records) == (2, [])
    assert list(tuning(specs)) == []


def test_each_winner_serves_the_sizes_nearest_to_it(specs):
    list(tuning(specs))
    (path,) = (specs / "tuning/sm_90").glob("*.1024.json")
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"schedule": record["schedule"] | {"threads": 64}}))
    assert ["threads=64" in launch_of(specs, n) for n in (4, 185360, 185364, 1 << 26)] == [True, True, False, False]


def test_a_record_that_cannot_run_is_refused_and_then_tuned_again(tmp_path):
    extra = "tune = { m = 16, n = 4096 }\nschedule = { vector = 4, threads = 256, cluster = 1 }"
    (tmp_path / "k.toml").write_text(spec_text(["x: f32[m, n]"], ["y: f32[m, n]"], "y = x / x.sum(-1)[:, None]", extra))
    list(tuning(tmp_path))
    (path,) = (tmp_path / "tuning/sm_90").iterdir()
    record = json.loads(path.read_text())
    for knobs, reason in [
        ({"resident": True, "staged": True}, "a row is either resident or staged"),
        ({"resident": True, "staged": False, "vector": 1, "unroll": 1}, "it does not fit m=16 n=4096"),
    ]:
        path.write_text(json.dumps(record | {"schedule": record["schedule"] | knobs}))
        with pytest.raises(fusecache.FusecacheError, match=f"{path.name} is not a tuning record .*{reason}"):
            fusecache.build(tmp_path, "90", tmp_path / "k.fcb", require_tuned=True)
    assert [result.record.schedule for result in tuning(tmp_path)] == [record["schedule"]]
    assert pipeline.build(tmp_path, "90", tmp_path / "k.fcb", require_tuned=True).kernels[0].tuned_points == 1


def test_a_record_outlives_new_names_and_not_new_arithmetic(specs):
    list(tuning(specs))
    text = (specs / "k.toml").read_text()
    (specs / "k.toml").write_text(text.replace("x", "input").replace("* 2", "* 3  # a comment"))
    assert "evict" in launch_of(specs, 4096)
    (specs / "k.toml").write_text(text.replace("x * 2", "x.exp()"))
    assert "evict" not in launch_of(specs, 4096)
    assert len(pipeline.build(specs, "90", specs / "k.fcb").stale_records) == 2


def test_candidates_that_are_wrong_die_or_hang_are_left_out_and_the_run_goes_on(specs):
    (specs / "k.toml").write_text((specs / "k.toml").read_text().replace(", 33554432", ""))
    (result,) = tuning(specs, modelled_gpu.troubled)
    assert result.record.microseconds == 8.5
    reasons = {problem.rpartition(": ")[2] for problem in result.problems}
    assert reasons == {"it gives a wrong result", "the measuring process died", "it hangs"}


def test_a_point_that_cannot_be_measured_is_reported_and_gets_no_record(specs):
    results = list(tuning(specs, modelled_gpu.out_of_memory))
    assert [(r.record, r.problems[0].rpartition(": ")[2]) for r in results] == [(None, "no room for the reference")] * 2
    assert not (specs / "tuning").exists()


def test_a_run_that_is_stopped_or_out_of_budget_keeps_its_records_and_the_next_does_the_rest(specs):
    assert [result.record for result in tuning(specs, budget=0)] == [None, None]
    (specs / "other.toml").write_text(spec_text(["x: f32[n]"], ["y: f32[n]"], "y = x.sin()", name="other"))
    with contextlib.closing(tuning(specs)) as running:
        first = next(running).record
    kept = {path: path.stat().st_mtime_ns for path in (specs / "tuning/sm_90").iterdir()}
    assert first.key not in [result.record.key for result in tuning(specs)]
    assert len(list((specs / "tuning/sm_90").iterdir())) == 3
    assert kept and all(path.stat().st_mtime_ns == time for path, time in kept.items())


def test_the_command_tunes_each_kind_of_gpu_on_its_own_workers_and_outlives_a_killed_one(specs, monkeypatch):
    measure = functools.partial(modelled_gpu.watched, specs, victim="process")
    gpus = [Gpu(f"GPU {n}", arch, str(n)) for n, arch in enumerate((HOPPER, Arch(8, 0), HOPPER, Arch(7, 0)))]
    monkeypatch.setattr("fusecache.cli.tune.need_gpu", str)
    monkeypatch.setattr("fusecache.tuning.gpus.visible_gpus", lambda: gpus)
    monkeypatch.setattr("fusecache.tuning.gpus.Worker", functools.partial(Worker, measure))

    def run(*words):
        return CliRunner().invoke(main, [words[0], str(specs), *words[1:]])

    for words, status, message in [
        (("tune", "--arch", "90,89"), 1, "needs a GPU that is sm_89, and there is only sm_70, sm_80, sm_90"),
        (("tune", "--arch", "90_virtual"), 2, "never tuned"),
        (("tune", "--arch", "8.9+PTX"), 1, "needs a GPU that is sm_89"),
        (("build", "--tune", "--arch", "90_virtual"), 2, "never tuned"),
    ]:
        refused = run(*words)
        assert refused.exit_code == status and message in refused.stderr
    result = run("tune", "--json")
    assert (result.exit_code, result.stderr) == (0, "") and (specs / "killed0").exists()
    found = [(row["arch"], row["gpu"] == "GPU 1", row["microseconds"]) for row in json.loads(result.stdout)]
    assert found == [("sm_80", True, 8.5)] * 2 + [("sm_90", False, 8.5)] * 2
    assert set((specs / "jobs").read_text().splitlines()) == {"0 sm_90", "1 sm_80", "2 sm_90"}
    fusecache.build(specs, "80,90,90_virtual", specs / "k.fcb", require_tuned=True)


class FakeWorker:
    def __init__(self, act):
        self.run = lambda job: act()


def lost(for_good):
    raise WorkerLost("it is gone", for_good)


def test_workers_run_side_by_side():
    meeting = threading.Barrier(3, timeout=30)
    workers = Workers([FakeWorker(meeting.wait) for _ in range(3)])
    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(workers.run, range(6))) == [0, 0, 1, 1, 2, 2]


def test_a_job_outlives_lost_machines_but_is_not_tried_for_ever():
    gone, dying = FakeWorker(lambda: lost(True)), FakeWorker(lambda: lost(False))
    assert Workers([*[gone] * 8, dying, FakeWorker(lambda: "done")]).run("job") == "done"
    with pytest.raises(fusecache.DeviceError, match="lost 5 times"):
        Workers([dying]).run("job")
    with pytest.raises(fusecache.DeviceError, match="every GPU"):
        Workers([gone, gone]).run("job")


def test_records_of_one_point_from_two_machines_merge_and_the_larger_gain_wins(tmp_path):
    def measured(machine, microseconds, default):
        facts = {"kernel": "k", "fingerprint": "f" * 16, "sizes": [8], "dims": ["n"], "gpu": machine, "nvrtc": ""}
        return Record(**facts, schedule={"scheduler": "row"}, microseconds=microseconds, default_microseconds=default)

    records = [measured("fast", 9.0, 10.0), measured("slow", 10.0, 20.0)]
    for record in records:
        RecordStore(tmp_path / record.gpu, HOPPER).put(record)
        shutil.copytree(tmp_path / record.gpu, tmp_path / "merged", dirs_exist_ok=True)
    merged = RecordStore(tmp_path / "merged", HOPPER)
    assert merged.get(records[0].key) == records[1]
    assert [json.loads(path.read_text())["gpu"] for path in merged.outdone()] == ["fast"]
    merged.put(again := measured("again", 9.5, 10.0))
    assert RecordStore(tmp_path / "merged", HOPPER).get(again.key) == again and not merged.outdone()


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ({A: [10, 10, 10], B: [9, 9, 9], C: [9.02, 9.02, 9.02]}, [B, C]),
        ({A: [10, 10, 10], B: [5, 11, 11]}, [A]),  # one lucky timing
        ({A: [9.5, 10, 10.5], B: [9.2, 9.7, 10.2]}, [A]),  # a gain within the noise
        ({B: [12, 12, 12]}, [B]),  # the default was rejected
    ],
)
def test_the_default_stays_unless_another_beats_the_noise(times, kept):
    assert acceptable(times, A) == kept


def test_a_schedule_that_is_near_the_best_at_several_sizes_serves_them_all():
    assert fewest([[A, B], [C, B], [C]]) in ([B, B, C], [A, C, C])
    assert fewest([[A, B], [C, B]]) == [B, B]


def test_a_trial_catches_an_in_place_kernel_that_is_right_only_the_first_time_or_writes_beside_its_output():
    text = spec_text(["x: f32[n]"], ["y: f32[n]"], "x += 1\ny = x * 2")
    (spec,), kernel = parse_specs(text), library_of(text).k
    trial = Trial(spec, spec.cases[0], {"n": 100}, DEVICE)
    assert [trial.mismatch(kernel) for _ in range(2)] == ["", ""]

    class Faulty:
        signature = kernel.signature

        def __init__(self, spoil):
            self.with_saved = lambda x, out: (kernel(x, out=out), spoil(x, out[0]))

    assert "'x': 100 of 100" in trial.mismatch(Faulty(lambda x, y: kernel(x)))
    assert "beside 'y'" in trial.mismatch(Faulty(lambda x, y: y.as_strided([1], [1], y.storage_offset() + 100).zero_()))


@pytest.mark.gpu
def test_tuning_rescues_a_bad_default(specs, monkeypatch):
    bad = PointwiseSchedule(vector=1, unroll=1, threads=32)
    monkeypatch.setattr(PointwiseScheduler, "defaults", lambda self, peel: [Option(bad)])
    large = max(
        (result.record for result in tuning(specs, measure_on_gpu, pipeline.native_arch())), key=lambda r: r.sizes
    )
    assert large.default_microseconds > 3 * large.microseconds
    kernel = fusecache.load(fusecache.build(specs, "native", specs / "k.fcb", require_tuned=True)).k
    x = torch.randn(1 << 25, device="cuda")
    assert "vector=1" not in kernel.launches(x)[0]
    assert kernel(x).equal(x * 2)


def sums_spec(dtype, length, extra=""):
    body = "y, s = x - x.amax(-1, keepdim=True), x.sum(0)"
    return spec_text(
        [f"x: {dtype}[m, n]"], [f"y: {dtype}[m, n]", "s: f32[n]"], body, f"tune = {{ m = 4096, n = {length} }}\n{extra}"
    )


@pytest.mark.parametrize("text", [sums_spec("f64", 65536), sums_spec("bf16", 4096, "schedule = { staged = true }")])
def test_the_variant_that_is_tuned_is_the_one_that_a_call_runs(text):
    plan = plan_kernel(parse_specs(text)[0], RecordStore(None, HOPPER))
    names = guard_names(plan.spec, plan.cases[0].case, plan.points[0].sizes)
    assert plan.points[0].variant is dispatched(plan.cases[0], names)[0]
    assert "carried" not in plan.points[0].variant.label


@pytest.mark.parametrize(
    ("text", "schedule"),
    [
        (sums_spec("f32", 4096), {"scheduler": "column", "vector": 4}),
        (spec_text(["x: f32[m, n]"], ["y: f32[m]"], "y = x.sum(-1)", "batch_invariant = true"), {"scheduler": "row"}),
    ],
)
def test_a_record_that_would_change_the_result_is_refused(specs, text, schedule):
    (specs / "k.toml").write_text(text)
    records = RecordStore(specs / "tuning", HOPPER)
    fingerprint, sizes = plan_kernel(parse_specs(text)[0], records).points[0].key
    facts = {"kernel": "k", "dims": [], "microseconds": 1.0, "default_microseconds": 1.0, "gpu": "", "nvrtc": ""}
    records.put(Record(fingerprint=fingerprint, sizes=list(sizes), schedule=schedule, **facts))
    with pytest.raises(fusecache.FusecacheError, match=r"json is not a tuning record \(its schedule cannot run k"):
        fusecache.emulate(specs)


def test_code_for_ragged_sizes_is_timed_and_kept_where_nothing_beats_it(tmp_path):
    text = spec_text(["x: f16[m, n]"], ["y: f16[n, m]"], "y = x.T * 2", "tune = { m = [197], n = [64] }")
    (tmp_path / "k.toml").write_text(text)
    assert [done.problems for done in tuning(tmp_path, modelled_gpu.all_alike)] == [[]]
    assert "ragged across" in fusecache.emulate(tmp_path).k.launches(torch.empty(197, 64).half())[0]
