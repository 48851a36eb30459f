"""What `fusecache inspect` says of this machine."""

import itertools
import zipfile

import pytest

import fusecache
from fusecache.core.arch import Arch
from fusecache.packaging.machine import Gpu, Machine, judge
from fusecache.packaging.machine.detection import FORCE_ARCH, FORCE_DRIVER
from fusecache.runtime.backend import Backend
from fusecache.runtime.bundle.reader import Bundle
from tests.runtime import support
from tests.runtime.support import FIXTURE

from .support import make_wheels, relabelled, run, run_json


@pytest.mark.parametrize(
    ("archs", "found", "answer", "targets", "reason"),
    [
        ("80 86 90", "13000 89 90", "yes", ["86_real", "90_real"], "GPU 0 (Mock GPU 0, sm_89): runs 86_real"),
        ("90", "13000 90 120", "only on some GPUs", ["90_real", None], "add 120_real to --arch"),
        ("100a", "13000 103", "no", [None], "no code for it"),
        ("90", "12080 90", "no", [None], "CUDA 13.0, and this one is for CUDA 12.8: upgrade it, or build with --cuda"),
        ("80_virtual", "13020 90", "only with allow_jit=True", ["80_virtual"], "would compile 80_virtual"),
        ("80_virtual", "13010 90", "no", [None], "the PTX of 80_virtual needs a driver for CUDA 13.2"),
        ("80_virtual 90", "13000 90", "yes", ["90_real"], "runs 90_real"),
        ("90", "13000", "no: the driver has no GPU", [], ""),
        ("90", "0", "no: no NVIDIA driver answers through NVML: Driver Not Loaded", [], ""),
        ("90", "13000 0 90", "yes (NVML cannot read GPU 0: GPU is lost)", ["90_real"], "GPU 1 "),
    ],
)
def test_whether_and_why(machine, tmp_path, archs, found, answer, targets, reason):
    machine(found)
    bundle = relabelled(tmp_path / "k.fcb", archs, min_jit_driver=13020)
    printed, here = run("inspect", bundle).stdout, run_json("inspect", bundle)["here"]
    assert f"runs here: {answer}\n" in printed and reason in printed
    assert here["runs"] == answer.startswith("yes") and [gpu["target"] for gpu in here["gpus"]] == targets


def test_the_overrides_ask_about_another_machine(machine, monkeypatch):
    machine("13000 90")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "runs here: no: CUDA_VISIBLE_DEVICES hides every GPU" in run("inspect", FIXTURE).stdout
    machine("0")
    monkeypatch.setenv(FORCE_DRIVER, "13.1")
    monkeypatch.setenv(FORCE_ARCH, "8.6")
    here = run_json("inspect", FIXTURE)["here"]
    assert here["runs"] and FORCE_ARCH in here["why"] and here["gpus"][0]["target"] == "80_real"


def test_the_stamp_is_shown(tmp_path):
    bundle = relabelled(tmp_path / "k.fcb", "90", version="1.4")
    assert "version 1.4, format 3" in run("inspect", bundle).stdout and run_json("inspect", bundle)["version"] == "1.4"
    assert run_json("inspect", FIXTURE)["version"] is None


def test_a_wheel_stands_for_its_bundle(tmp_path):
    bundle = relabelled(tmp_path / "k.fcb", "90")
    (wheel,) = make_wheels(bundle, tmp_path, "--pure")
    (fewer,) = make_wheels(relabelled(tmp_path / "fewer.fcb", "90", names=["scale"]), tmp_path / "fewer", "--pure")
    assert run_json("inspect", wheel) == run_json("inspect", bundle)
    assert "is whole" in run("verify", wheel).stdout and run("diff", bundle, wheel).stdout == "no changes\n"
    assert [change["kernel"] for change in run_json("diff", wheel, fewer, status=1)["changes"]] == ["total"]


def test_a_wheel_that_allows_jit_runs_its_ptx(machine, tmp_path):
    machine("13020 90")
    bundle = relabelled(tmp_path / "k.fcb", "80_virtual", min_jit_driver=13020)
    wheels = [make_wheels(bundle, tmp_path / str(len(more)), "--pure", *more)[0] for more in ((), ("--allow-jit",))]
    assert [run_json("inspect", wheel)["here"]["runs"] for wheel in wheels] == [False, True]


def test_a_changed_or_foreign_wheel_is_named(tmp_path):
    (wheel,) = make_wheels(relabelled(tmp_path / "k.fcb", "90"), tmp_path, "--pure")
    changed, foreign, cut = (tmp_path / f"{name}.whl" for name in ("changed", "foreign", "cut"))
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(changed, "w") as new, zipfile.ZipFile(foreign, "w") as other:
        for name in old.namelist():
            new.writestr(name, old.read(name) + b"\n" * name.endswith("/plan.py"))
        other.writestr("other/__init__.py", "")
    cut.write_bytes(wheel.read_bytes()[:1000])
    assert "plan.py does not match its digest" in run("verify", changed, status=1).stderr
    assert "no packages with a kernels.fcb" in run("inspect", foreign, status=1).stderr
    assert "is damaged" in run("inspect", cut, status=1).stderr


def test_the_verdict_is_what_the_runtime_does(tmp_path):
    bundle = Bundle.open(relabelled(tmp_path / "k.fcb", "86 90a 90_virtual 100f 120a", min_jit_driver=13020))
    for cuda, number, allow_jit in itertools.product((12090, 13000, 13020), (80, 89, 90, 103, 110, 120, 121), (0, 1)):
        chip = Arch(*divmod(number, 10))
        (verdict,) = judge(bundle, Machine(cuda, gpus=[Gpu(0, "", chip)])).gpus
        driver = support.Machine((chip,), cuda)
        try:
            loaded = Backend(bundle, lambda driver=driver: driver, allow_jit=allow_jit).arch(0)
        except fusecache.FusecacheError:
            loaded = None
        assert loaded == (verdict.target if verdict.runs or allow_jit else None)
