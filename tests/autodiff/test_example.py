"""examples/train.py: 200 steps on a GPU, and a few small ones on the emulator."""

import runpy

from ..support import DEVICE, ROOT, library_of


def test_the_losses_track_pytorchs():
    examples = ROOT / "examples"
    kernels = library_of(
        "\n".join(path.read_text() for path in (examples / "transformer.toml", ROOT / "specs/optimizers.toml"))
    )
    sizes = (200, 16, 128) if DEVICE == "cuda" else (6, 2, 24)
    train = runpy.run_path(str(examples / "train.py"))["train"]
    losses = list(train(kernels, (ROOT / "docs/language.md").read_bytes(), *sizes, DEVICE))
    assert max(abs(ours / theirs - 1) for ours, theirs in losses) < 0.02
    assert losses[-1][0] < losses[0][0] - 0.5
