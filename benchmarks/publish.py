"""Writes the results of `fusecache bench --json` into docs/performance.md, between its markers, and draws its chart."""

from __future__ import annotations

import re
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from fusecache.bench.report import Results, read_results
from fusecache.bench.report.charts import line_chart
from fusecache.bench.report.results import Row, show_equal

DOCS = Path(__file__).parents[1] / "docs"
Columns = dict[str, Callable[[Row], object]]


def _time(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def _name(row: Row) -> str:
    flags = [part for part in row.case.split(", ") if part.endswith(("=False", "=True")) and "neox" in part]
    return f"`{row.kernel}`" + "".join(f", {flag}" for flag in flags)


def _target(row: Row) -> str:
    if row.target is None:
        return ""
    return (
        f"{row.target:g}"
        if row.fusecache <= row.target
        else f"{row.target:g}, **missed by {row.fusecache / row.target - 1:.1%}**"
    )


COLUMNS: Columns = {
    "kernel": _name,
    "sizes": lambda row: " x ".join(map(str, row.sizes.values())) + show_equal(row.equal),
    "launches": lambda row: len(row.schedules),
    "floor": lambda row: _time(row.floor),
    "fusecache": lambda row: f"**{_time(row.fusecache)}**",
    "of floor": lambda row: f"{row.floor / row.fusecache:.0%}" if row.floor else "",
    "no pdl": lambda row: _time(row.no_overlap),
    "untuned": lambda row: _time(row.untuned),
    "eager": lambda row: _time(row.eager),
    "torch.compile": lambda row: _time(row.compile),
    "cuda.compute": lambda row: _time(row.cuda_compute),
    "cuBLASLt": lambda row: _time(row.cublaslt),
    "built-in": lambda row: _time(row.builtin),
    "flash": lambda row: _time(row.flash),
    "cuDNN": lambda row: _time(row.cudnn),
    "flex": lambda row: _time(row.flex),
    "target": _target,
}


def table(rows: Sequence[Row], without: Sequence[str] = ()) -> str:
    columns = {name: cell for name, cell in COLUMNS.items() if name not in without and any(map(cell, rows))}
    lines = [list(columns), ["---"] * len(columns), *([cell(row) for cell in columns.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _summary(rows: Sequence[Row]) -> str:
    ratios = [row.compile / row.fusecache for row in rows if row.compile]
    untuned = statistics.geometric_mean(row.untuned / row.fusecache for row in rows if row.untuned)
    met = sum(row.fusecache <= row.target for row in rows if row.target)
    return (
        f"Of these {len(rows)} rows, {met} meet their targets. The geometric mean of the speed-ups over\n"
        f"torch.compile is **{statistics.geometric_mean(ratios):.2f}x**, and the lowest is {min(ratios):.3f}x.\n"
        f"An untuned build takes {untuned - 1:.1%} longer than a tuned one, by the same mean."
    )


def _widths(rows: Sequence[Row]) -> tuple[str, str]:
    shares: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        shares.setdefault(row.kernel, []).append(([*row.sizes.values()][-1], 100 * (row.floor or 0) / row.fusecache))
    lines = [["width", *(f"`{kernel}`" for kernel in shares)], ["---"] * (len(shares) + 1)]
    lines += [[points[0][0], *(f"{share:.0f}%" for _, share in points)] for points in zip(*shares.values())]
    chart = line_chart("Share of the memory floor, by width", "elements in a row", shares, in_percent=True, width=760)
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), chart


def _speed_ups(rows: Sequence[Row]) -> str:
    ratios = sorted((row.compile / row.fusecache, row.kernel) for row in rows if row.compile)
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    behind = ", ".join(f"`{kernel}` ({ratio:.2f}x)" for ratio, kernel in ratios if ratio < 1 / 1.05)
    return (
        f"Over the {len(ratios)} that torch.compile ran, the geometric mean of the speed-ups is **{mean:.2f}x**.\n"
        + (f"More than 5% behind: {behind}." if behind else f"The lowest is {ratios[0][0]:.2f}x, on `{ratios[0][1]}`.")
    )


def _served_products(shapes: Sequence[Row], quantized: Sequence[Row]) -> dict[str, str]:
    ratios = [row.eager / row.fusecache for row in shapes if row.eager]
    summary = (
        f"Over these {len(ratios)} shapes, the geometric mean of the speed-ups over cuBLAS is "
        f"**{statistics.geometric_mean(ratios):.2f}x**, and the lowest is {min(ratios):.2f}x."
    )
    without = ["no pdl", "untuned", "of floor"]
    return {"shapes": f"{summary}\n\n{table(shapes, [*without, 'kernel'])}", "quantized": table(quantized, without)}


def _outside_the_library(results: Results) -> dict[str, str]:
    groups = {name: [row for row in results.rows if row.group == name] for name in ("kinds", "models")}
    without = ["no pdl", "untuned", "of floor"]
    return {name: f"{_speed_ups(rows)}\n\n{table(rows, without)}" for name, rows in groups.items() if rows}


def blocks(results: Results) -> dict[str, str]:
    def group(name: str) -> list[Row]:
        return [row for row in results.rows if row.group == name]

    if group("shapes"):
        return _served_products(group("shapes"), group("quantized"))
    if group("attention"):
        return {"attention": table(group("attention"), ["no pdl", "untuned", "of floor"])}
    if group("kinds") or group("models"):
        return _outside_the_library(results)
    widths, chart = _widths(group("widths"))
    (DOCS / "widths.svg").write_text(chart + "\n", encoding="utf-8")
    floor = "{:.1f} + {:.3f} * MB read + {:.3f} * MB written".format(*results.floor.values())
    return {
        "machine": f"GPU: {results.gpu}. PyTorch: {results.torch}. Floor, in microseconds:\n`{floor}`.",
        "summary": _summary(group("fusions")),
        "large": table([row for row in group("fusions") if row.floor], ["launches", "no pdl"]),
        "decode": table([row for row in group("fusions") if not row.floor], ["launches"]),
        "widths": widths,
        "products": table(group("products"), ["no pdl", "of floor"]),
        "serving": table(group("serving"), ["no pdl"]),
        **{name: table(group(name), ["launches", "no pdl"]) for name in ("plain", "training", "algorithms")},
    }


def main() -> None:
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, block in blocks(read_results(Path(sys.argv[1]))).items():
        text = re.sub(
            rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", lambda m, block=block: f"{m[1]}{block}\n{m[2]}", text
        )
        if name != "widths":
            print(block, end="\n\n")
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
