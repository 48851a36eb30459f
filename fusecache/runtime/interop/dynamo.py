"""Keeps torch.compile from tracing the runtime, without importing PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


class Untraced:
    """A function that torch.compile runs as it is, at a graph break."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._disabled: Callable[..., Any] | None = None

    def get(self) -> Callable[..., Any]:
        if self._disabled is None and "torch._dynamo" in sys.modules:
            self._disabled = sys.modules["torch"].compiler.disable(self._function)
        return self._disabled or self._function

    # Dynamo would otherwise inline `get`, and walk all of `sys.modules`. That fails if anything imports meanwhile.
    get._torchdynamo_disable = True  # type: ignore[attr-defined]
