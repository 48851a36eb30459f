"""A spec's names and docs as C. Whatever they hold, they stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable

_LONGEST_STRING = 1000  # bytes. ISO C asks compilers to take only 4,095.
# Of C and C++, with the lower-case macros of their libraries and compilers, and the names that we add to a function.
_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else emit enum errno explicit export extern false float for friend goto i386 if imaginary inline int
    linux long math_errhandling mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signals signed sizeof slots static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid
    typename typeof typeof_unqual union unix unsigned using virtual void volatile while xor xor_eq
    bound stream workspace workspace_bytes
    """.split()  # noqa: SIM905 - a list would take a page
)


def identifier(name: str) -> str:
    """To follow the library's prefix."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: "_" if found[0] == "-" else f"u{ord(found[0]):04x}", name)


def parameter(name: str, slot: int, library: str) -> str:
    """The spec's own name, where that can be nothing else in a program that includes the header, or a numbered one."""
    is_safe = (
        re.fullmatch(rf"(?!argument_\d|fc_|fusecache_|{library}_)[a-z][a-z0-9_]*(?<!_t)", name)
        and name not in _RESERVED
    )
    return name if is_safe else "_".join(["argument", str(slot + 1), *re.findall("[A-Za-z0-9]+", name)])


def string(text: str, is_whole: bool = False) -> str:
    """Unless it `is_whole`, a long one is cut short."""
    data = text.encode(errors="replace")
    if len(data) > _LONGEST_STRING or 0 in data:
        if is_whole:
            raise ValueError(f"C cannot hold the name {text[:60]!r}")
        data = data.replace(b"\0", b" ")[:_LONGEST_STRING].decode(errors="ignore").encode()
    return '"' + "".join(chr(one) if 32 <= one < 127 and one not in b'"\\?' else f"\\{one:03o}" for one in data) + '"'


def comment(text: str) -> str:
    """No line can end it early, or join the next through a backslash or a trigraph."""
    lines = ["".join(one if one.isprintable() else " " for one in line) for line in text.strip().splitlines()]
    lines = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line).rstrip() for line in lines]
    return "/**\n" + "".join(f" * {line}{' .' * line.endswith(chr(92))}".rstrip() + "\n" for line in lines) + " */"


def braced(*fields: object) -> str:
    return "{" + ", ".join(str(field).lower() if isinstance(field, bool) else str(field) for field in fields) + "}"


class Arrays:
    """The static arrays of one source file."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, type: str, name: str, items: Iterable[object], across: int = 1) -> str:
        """Gives what to point to it with. C has no empty arrays."""
        if not (texts := list(map(str, items))):
            return "NULL"
        rows = ("    " + ", ".join(texts[first : first + across]) + "," for first in range(0, len(texts), across))
        self.lines += [f"static {type} const fc_own_{name}[] = {{", *rows, "};\n"]
        return f"fc_own_{name}"
