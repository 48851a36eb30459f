"""Fills a stage in shared memory with an operand that is no plain matrix. It always lies there along K."""

from __future__ import annotations

from fusecache.codegen.scope import Scope
from fusecache.lower.values import extent_of

from .operands import LINE_BYTES, Operand, Route
from .prologue import Patches, Registers

_VECTORS = 8  # of 16 bytes, in a line


class Filler:
    """Neighbouring threads take neighbouring patches along K, and then go on to further lines."""

    def __init__(self, scope: Scope, operand: Operand, first: str, side: int, threads: int) -> None:
        """For `side` lines from `first` on."""
        self.is_computed, tile_k = operand.route is Route.COMPUTED, LINE_BYTES // operand.dtype.size
        self._lines, width = operand.patch_shape(tile_k // _VECTORS, most_lines=8)
        self._across, self._may_end = tile_k // width, extent_of(operand.k) % tile_k != 0
        down, count = threads // self._across, side // self._lines
        self._column = f"threadIdx.x % {self._across}"
        own = scope.declare("i32", "own_row", f"threadIdx.x % {threads} / {self._across}")
        self._rows = [f"({own} + {start})" for start in range(0, count, down)]
        self._conditions = [f"{row} < {count}" if count % down else "" for row in self._rows]
        places = [f"({first}) / {self._lines} + {row}" for row in self._rows]
        self.patches = Patches(scope, operand, (self._lines, width), places)
        self._wanted = [""] * len(self._rows) * self._lines

    @property
    def lines(self) -> list[str]:
        """The thread's own, counted from `first`."""
        return [f"{row} * {self._lines} + {line}" for row in self._rows for line in range(self._lines)]

    def zero_unless(self, wanted: list[str]) -> None:
        """`wanted` has a condition for each of `lines`."""
        self._wanted = wanted

    def column(self, step: str) -> str:
        return f"({step}) * {self._across} + i32({self._column})"

    def _place(self, stage: str, row: str, line: int = 0, vector: int = 0) -> str:
        first = f"({self._column} * {_VECTORS // self._across} + {vector}) * 8"
        return f"{stage} + fc::swizzled({row} * {self._lines} + {line}, {first})"

    def copy(self, scope: Scope, step: str, stage: str) -> None:
        places = [self._place(stage, row) for row in self._rows]
        self.patches.copy(scope, self.column(step), places, self._conditions, self._wanted)

    def write(self, scope: Scope, step: str, stage: str, registers: Registers) -> None:
        lines = self.patches.words(scope, self.column(step), registers, self._may_end)
        for number, words in enumerate(lines):
            row, line = divmod(number, self._lines)
            for vector in range(len(words) // 4):
                place, own = self._place(stage, self._rows[row], line, vector), words[4 * vector : 4 * vector + 4]
                own = [f"{self._wanted[number]} ? ({word}) : 0u" for word in own] if self._wanted[number] else own
                scope.emit(f"fc::write_vector({place}, {', '.join(own)});", self._conditions[row])
