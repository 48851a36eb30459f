"""What `fusecache bench --json` prints, as the report reads it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from fusecache.core.errors import FusecacheError

Microseconds = Annotated[float, Field(ge=1e-3, le=1e12)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Row(BaseModel):
    kernel: str
    case: str = ""
    group: str = ""
    sizes: dict[str, Count]
    equal: Annotated[float, Field(ge=0, le=1)] = 0
    schedules: list[str] = []
    bytes_read: Count
    bytes_written: Count
    fusecache: Microseconds
    floor: Microseconds | None = None
    target: Microseconds | None = None
    untuned: Microseconds | None = None
    no_overlap: Microseconds | None = None
    eager: Microseconds | None = None
    compile: Microseconds | None = None
    cuda_compute: Microseconds | None = None
    cublaslt: Microseconds | None = None
    builtin: Microseconds | None = None
    flash: Microseconds | None = None
    cudnn: Microseconds | None = None
    flex: Microseconds | None = None


class Results(BaseModel):
    gpu: str
    torch: str
    floor: dict[str, float]
    rows: list[Row]


def show_equal(share: float) -> str:
    """What follows a row's sizes."""
    return f", {share:.0%} equal" if share else ""


def read_results(path: Path) -> Results:
    try:
        return Results.model_validate_json(path.read_bytes())
    except OSError as error:
        raise FusecacheError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = f" at '{'.'.join(map(str, first['loc']))}'" if first["loc"] else ""
        raise FusecacheError(f"{path} is not what `fusecache bench --json` prints ({first['msg']}{place})") from None
