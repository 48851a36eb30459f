"""The whole capture: an exported program, then a graph of ops that specs have, then a spec file and its constants."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.export import ExportedProgram

from fusecache.core.errors import CaptureError
from fusecache.core.files import check_output, write_output
from fusecache.frontend import limits

from .exported import Exported
from .program import Program
from .spec_text import SpecWriter

_FOR_CHECKPOINTS = "For a checkpoint of transformers, put --transformers before its name or folder"


def check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", name)):
        raise CaptureError(f"{name!r:.60} cannot be a model's name: use up to 40 letters, digits and underscores")


def exported(model: Any, all_logits: bool = False) -> Exported:
    """`model` is an `ExportedProgram`, or a model of transformers."""
    if isinstance(model, ExportedProgram):
        return Exported(model)
    if "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel):
        from . import hugging_face

        return hugging_face.export(model, all_logits)
    raise CaptureError(
        f"expected what torch.export.export returns, or a model of transformers, got {type(model).__name__}"
    )


def load_program(path: Path) -> ExportedProgram:
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise CaptureError(f"cannot read {path}: {error.strerror}. {_FOR_CHECKPOINTS}") from None
    except Exception as error:  # its zip, JSON and weights each have their own errors
        problem = f"{path} is not a file from torch.export.save: {str(error).strip()[:200]}"
        raise CaptureError(f"{problem}\nA file from torch.save has no graph. {_FOR_CHECKPOINTS}") from None


def capture(model: Exported, name: str, output: str | os.PathLike[str], overwrite: bool = False) -> Path:
    """Writes `NAME.toml` into the folder `output`, and `NAME.safetensors` if the model has constants."""
    check_name(name)
    path, constants_path = (Path(output) / f"{name}.{suffix}" for suffix in ("toml", "safetensors"))
    program = Program(model)
    files = {path: SpecWriter(model, program, name).text(constants_path.name).encode()}
    if any(tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor) for tensor in program.constants.values()):
        raise CaptureError(f"these constants travel with the specs, and need values: {', '.join(program.constants)}")
    if program.constants:
        copies = {key: one.detach().cpu().contiguous().clone() for key, one in program.constants.items()}
        files = {constants_path: safetensors.torch.save(copies), **files}
    for file, data in files.items():
        limit = limits.FILE_BYTES if file == path else limits.CONSTANT_BYTES
        if len(data) > limit:
            raise CaptureError(f"{file} would have {len(data)} bytes, over the limit of {limit}")
        check_output(file)
        if not overwrite and file.is_file() and file.read_bytes() != data:
            raise CaptureError(
                f"{file} exists, and has other contents: delete it, or pass --overwrite (overwrite=True)"
            )
    for file, data in files.items():
        write_output(file, data)
    return path
