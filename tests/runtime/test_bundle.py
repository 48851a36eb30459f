"""The reader, on damaged, hostile, old and new files."""

import copy
import hashlib
import io
import json
import os
import random
import time
import tracemalloc
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusecache
from fusecache import BundleError, CallError, FusecacheError
from fusecache.compiler.planning.records import RecordStore
from fusecache.compiler.toolchain.writer import pack_bundle
from fusecache.core.arch import Arch
from fusecache.runtime.bundle import reader as reader
from fusecache.runtime.bundle.reader import Bundle, digest

from .support import FIXTURE, SECOND_FIXTURE, THIRD_FIXTURE, Machine, bundle, emulated

FIXTURE_SHA256 = "fdc1d379db4c4f01a1a4c14db317395ea7e531bec478122e814037a24ab94b31"
SECOND_SHA256 = "518f5d778bde45319e33c2fef608681f4710fc7a50087b0d4c318bb9c84e3bca"
THIRD_SHA256 = "c528d5d1af91e33e5cbb5d450a69d0665aedea96a30b6df690f1f1da1a40ca1f"
H100 = Arch(9, 0)
IMAGE = b"stands in for a cubin"


def contents(data):
    """Everything that the runtime would ever take from the file."""
    opened = Bundle(data, "k.fcb")
    descriptions = [opened.description(kernel, arch) for kernel in opened.kernels for arch in opened.archs]
    return opened.manifest, descriptions, [opened.image(image) for one in descriptions for image in one["images"]]


def contents_or_refusal(data):
    try:
        return contents(data)
    except BundleError:
        return None


def packed(description, compress=True):
    description = {**description, "images": [digest(IMAGE)] * len(description["images"])}
    return pack_bundle({H100: {"k": description}}, [IMAGE], {}, compress=compress)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def manifest(**changes):
    fields = {"format": 1, "archs": ["90_real"], "kernels": {}, "min_driver": 0, "toolchain": {}}
    return json.dumps(fields | changes).encode()


def with_description(data):
    index = {"k": {"90_real": digest(data)}}
    return zipped({"manifest.json": manifest(kernels=index), reader.description_path(digest(data)): data})


class Idle(Machine):
    """Plans and packs calls, and runs nothing."""

    def load(self, image, function):
        return 0

    def launch(self, prepared, stream, parameters):
        pass

    def fill(self, address, word, count, stream):
        pass


def use(data, *arguments):
    return emulated(Idle(), source=Bundle(data, "k.fcb")).k(*(arguments or [torch.ones(8)]))


@pytest.fixture(scope="module")
def scale():
    return Bundle.open(FIXTURE).description("scale", H100)


def test_the_first_format_still_opens():
    kernels = fusecache.load(FIXTURE, sha256=FIXTURE_SHA256)
    assert list(kernels) == ["scale", "total"]
    assert "Multiply by a number." in kernels.scale.__doc__
    assert Bundle.open(FIXTURE).verify() == sum(1 for _ in zipfile.ZipFile(FIXTURE).infolist()) - 1
    kernels = emulated(Idle(), source=Bundle.open(FIXTURE))
    assert kernels.scale.launches(torch.ones(8)) == ["pointwise vector=4 unroll=2 threads=256; unit inner stride"]
    assert kernels.total(torch.ones(2, 2**17)).shape == ()


@pytest.mark.gpu
def test_the_first_format_still_runs():
    if torch.cuda.get_device_capability()[0] not in (8, 9):
        pytest.skip("the fixture has code for sm_80 and sm_90")
    kernels, x = fusecache.load(FIXTURE), torch.randint(9, (2**18,), device="cuda").float()
    assert torch.equal(kernels.scale(x[1::3], 3), x[1::3] * 3)
    assert kernels.total(x) == x.sum()


def test_the_second_format_still_opens():
    kernels = emulated(Idle(), source=Bundle.open(SECOND_FIXTURE, SECOND_SHA256))
    (label,) = kernels.project.launches(torch.ones(1024, 72).half(), torch.ones(2048, 72).half())
    assert label.startswith("wgmma height=128 width=128")


def test_the_third_format_still_opens():
    opened = Bundle.open(THIRD_FIXTURE, THIRD_SHA256)
    (label,) = emulated(Idle(), source=opened).project.launches(torch.ones(100, 72).half(), torch.ones(2048, 72).half())
    assert opened.manifest["format"] == 3 and "fitted" in label


@pytest.mark.gpu
@pytest.mark.parametrize("fixture", [SECOND_FIXTURE, THIRD_FIXTURE], ids=["second", "third"])
def test_a_later_format_still_runs(fixture):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the fixture has code for sm_90")
    x, w = (torch.randint(-2, 3, (rows, 72), device="cuda").half() for rows in (1024, 2048))
    assert torch.equal(fusecache.load(fixture).project(x, w), x @ w.T)


def test_a_reader_of_the_first_format_refuses_the_second(monkeypatch):
    monkeypatch.setattr(reader, "FORMAT", 1)
    with pytest.raises(BundleError, match="has format 2, and this fusecache reads up to format 1: upgrade"):
        fusecache.load(SECOND_FIXTURE)


def test_the_first_tuning_record_still_opens():
    record = RecordStore(FIXTURE.parent / "records", H100).get(("a75b2f48007891e9", (33554432,)))
    assert (record.kernel, record.winner.scheduler, record.winner.threads) == ("scale", "pointwise", 256)


def test_a_pin_admits_one_file():
    assert len(fusecache.load(FIXTURE, sha256=FIXTURE_SHA256.upper())) == 2
    with pytest.raises(BundleError, match=f"not the pinned bundle: expected SHA-256 0+, got {FIXTURE_SHA256}"):
        fusecache.load(FIXTURE, sha256="0" * 64)
    for pin in ("", "abc", FIXTURE_SHA256.encode()):
        with pytest.raises(BundleError, match="64 hexadecimal digits"):
            fusecache.load(FIXTURE, sha256=pin)


def test_a_large_file_is_read_whole(tmp_path, scale):
    image = random.Random(0).randbytes(5 << 20)
    data = pack_bundle({H100: {"k": scale}}, [image], {}, compress=False)
    (tmp_path / "k.fcb").write_bytes(data)
    assert Bundle.open(tmp_path / "k.fcb", hashlib.sha256(data).hexdigest()).image(digest(image)) == image


def test_what_is_not_a_bundle(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "empty", tmp_path / "pipe", tmp_path / "missing", "a\0b", __file__, 0, None):
        with pytest.raises(BundleError):
            fusecache.load(path)


@pytest.mark.parametrize("compress", [True, False])
def test_every_truncation_and_flipped_byte(scale, compress):
    data = packed(scale, compress)
    whole = contents(data)
    for position in range(len(data)):
        assert contents_or_refusal(data[:position]) is None
        for mask in (0x01, 0x80, 0xFF):
            flipped = data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]
            assert contents_or_refusal(flipped) in (None, whole)


@settings(max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 1499), st.integers(0, 8), st.binary(max_size=8)), min_size=1, max_size=4))
def test_spliced_bytes(scale, edits):
    data = bytearray(packed(scale))
    whole = contents(bytes(data))
    for position, length, replacement in edits:
        data[position : position + length] = replacement
    assert contents_or_refusal(bytes(data)) in (None, whole)


def test_a_changed_image_never_reaches_the_driver():
    with zipfile.ZipFile(FIXTURE) as archive:
        members = {name: archive.read(name) + b"\0" * name.startswith("images") for name in archive.namelist()}
    machine = Machine()
    with pytest.raises(BundleError, match="does not match its digest"):
        emulated(machine, source=Bundle(zipped(members), "k.fcb")).scale(torch.ones(8))
    assert machine.loaded == []


def lying_about_its_size(method=zipfile.ZIP_DEFLATED):
    data = bytearray(zipped({"manifest.json": b" " * (64 << 20)}, method))
    size = data.rindex(b"PK\1\2") + 24
    data[size : size + 4] = (100).to_bytes(4, "little")
    return bytes(data)


def with_too_many_members():
    data = zipped({"manifest.json": manifest()})
    start, end = data.rindex(b"PK\1\2"), data.rindex(b"PK\5\6")
    directory = data[start:end] * (reader.MAX_MEMBERS + 1)
    return data[:start] + directory + data[end : end + 12] + len(directory).to_bytes(4, "little") + data[end + 16 :]


HOSTILE = {
    "deep manifest": lambda: zipped({"manifest.json": b"[" * 500_000}),
    "deep description": lambda: with_description(b'{"a":' * 500_000),
    "bomb of a manifest": lambda: zipped({"manifest.json": b" " * (64 << 20)}),
    "bomb of a description": lambda: with_description(b" " * (64 << 20)),
    "bomb that lies about its size": lying_about_its_size,
    "bomb in bzip2": lambda: lying_about_its_size(zipfile.ZIP_BZIP2),
    "many members": with_too_many_members,
    "bomb of small lists": lambda: with_description(b'{"a":[' + b"[]," * 3_000_000 + b"[]]}"),
    "huge number": lambda: zipped({"manifest.json": b'{"format":' + b"9" * 2_000_000 + b"}"}),
    "huge float": lambda: zipped({"manifest.json": manifest(min_driver=float("inf"))}),
    "version of a wrong type": lambda: zipped({"manifest.json": manifest(version=[1])}),
    "driver of a wrong type": lambda: zipped({"manifest.json": manifest(min_jit_driver="13")}),
    "many archs": lambda: zipped({"manifest.json": manifest(archs=["90"] * 100_000)}),
    "no archs": lambda: zipped({"manifest.json": manifest(archs=[])}),
    "path": lambda: zipped(
        {"manifest.json": manifest(kernels={"k": {"90_real": "../../secret"}}), "secret.json": b"{}"}
    ),
    "wrong types": lambda: zipped({"manifest.json": manifest(kernels={"k": 7})}),
    "not an object": lambda: zipped({"manifest.json": b"[]"}),
    "not text": lambda: zipped({"manifest.json": b"\xff\xfe"}),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_quickly_and_in_little_memory(name):
    data, machine = HOSTILE[name](), Idle()
    tracemalloc.start()
    start = time.process_time()
    try:
        with pytest.raises(BundleError, match="damaged") as caught:
            emulated(machine, source=Bundle(data, "k.fcb"))["k"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.process_time() - start < 2 and peak < 32 << 20 and len(str(caught.value)) < 400


def nested(depth):
    formula = "n"
    for _ in range(depth):
        formula = ["add", formula, 1]
    return formula


@pytest.mark.parametrize(
    "formula",
    [["mul", *[2**100] * 30_000], ["mul", 10**4000, "n"], ["round", "n", -(10**12)], nested(600), [], "nothing", None],
    ids=["long", "large", "slow", "deep", "empty", "unknown", "null"],
)
def test_a_hostile_formula(scale, formula):
    description = copy.deepcopy(scale)
    description["cases"][0]["variants"][0]["steps"][0][0]["grid"] = "here"
    text = json.dumps(description).replace('"here"', json.dumps(formula))
    opened = Bundle(with_description(text.encode()), "k.fcb")
    opened.image = lambda sha256: IMAGE
    with pytest.raises(BundleError, match="damaged"):
        emulated(Idle(), source=opened).k(torch.ones(8))


def places(content):
    for key in content if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else ():
        yield content, key
        yield from places(content[key])


@pytest.mark.parametrize("kernel", ["affine", "tally"])
def test_any_wrong_value_in_a_description_gives_an_error_of_ours(kernel):
    description = bundle("cpu").description(kernel, H100)
    description["cases"] = [case for case in description["cases"] if not any(case["flags"].values())][:1]
    x = torch.ones(4, 8) if kernel == "affine" else torch.ones(2**17)
    assert use(packed(description), x) is not None
    choice, everywhere, refused = random.Random(0).choice, list(places(description)), 0
    machine = Idle()
    for _ in range(400):
        container, key = choice(everywhere)
        before, container[key] = container[key], choice([None, -1, 0, 1.5, 2**70, "x", "", [], {}, [[]], ["add"], True])
        try:
            data = pack_bundle({H100: {"k": description}}, [], {}, compress=False)
            opened = Bundle(data, "k.fcb")
            opened.image = lambda sha256: IMAGE
            emulated(machine, source=opened).k(x)
        except (BundleError, CallError):
            refused += 1
        container[key] = before
    assert refused > 20


def test_a_newer_format_says_to_upgrade():
    with pytest.raises(BundleError, match="format 3.*upgrade fusecache"):
        Bundle(zipped({"manifest.json": b'{"format": 4}'}), "k.fcb")


@pytest.mark.parametrize(
    ("old", "new"), [('"launch"', '"graph"'), ('"pointer"', '"texture"'), ('"div"', '"isqrt"'), ('"f32"', '"f4"')]
)
def test_a_newer_kind_says_to_upgrade(scale, old, new):
    with pytest.raises(BundleError, match=f"'{new[1:-1]}'.*upgrade fusecache"):
        use(packed(json.loads(json.dumps(scale).replace(old, new))))


def test_the_writer_refuses_what_the_reader_would(scale):
    with pytest.raises(FusecacheError, match="too large for a bundle"):
        packed({**scale, "doc": " " * reader.MAX_DESCRIPTION_BYTES})


def test_opening_reads_nothing_of_the_kernels_that_are_not_called(scale, monkeypatch):
    scale = {**scale, "images": [digest(IMAGE)] * 3}
    data = pack_bundle({H100: {f"k{n}": {**scale, "doc": str(n)} for n in range(500)}}, [IMAGE], {})
    read, members = zipfile.ZipFile.open, []
    monkeypatch.setattr(
        zipfile.ZipFile, "open", lambda self, entry: members.append(entry.filename) or read(self, entry)
    )
    emulated(Idle(), source=Bundle(data, "k.fcb")).k250(torch.ones(8))
    assert [name.split("/")[0] for name in members] == ["manifest.json", "kernels", "images"]


@pytest.mark.parametrize(
    ("pointers", "built_for", "needed"), [(496, 12000, 12000), (497, 12000, 12010), (497, 13000, 13000)]
)
def test_parameters_over_4_kb_need_cuda_12_1(pointers, built_for, needed):
    launch = {"parameters": [["size", "i32", 1], *[["pointer", "x"]] * (pointers - 1), ["tensor_map", "x"]]}
    described = {"cases": [{"variants": [{"steps": [[{"kind": "fill"}], [launch]]}]}]}
    assert Bundle(pack_bundle({H100: {"k": described}}, [], {}, built_for), "k.fcb").min_driver == needed
