"""The README's chart, from the rows that `benchmarks.gpu --json` writes."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(rows: list[dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    middles = [median(row["ratios"]) for row in rows]
    below = [middle - min(row["ratios"]) for middle, row in zip(middles, rows, strict=True)]
    above = [max(row["ratios"]) - middle for middle, row in zip(middles, rows, strict=True)]
    bars = axes.barh(range(len(rows)), middles, xerr=(below, above), color="#1f6fb2", ecolor="#555")
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    labels = [f"{row['row']}, {row['ours']['name']}\nvs {row['peer']['name']}" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("our tokens/s over the peer's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):  # the same figures give the same file
        figure.savefig(file, metadata={"Date": None})
