"""The report's closing summary, in Markdown."""

from collections import Counter, defaultdict
from statistics import median
from typing import Any

_COLUMNS = ["workload", "side", "tokens/s (min-max)", "speed ratio", "peak GiB", "memory ratio", "GPU busy"]


def summary(content: dict[str, Any]) -> str:
    """A side's ratios are over the first side of its workload."""
    results = content["cases"]
    by_workload = defaultdict(dict)
    for name, result in results.items():
        if name.startswith("speed/") and result["status"] == "passed":
            _, workload, side = name.split("/")
            by_workload[workload][side] = result["figures"]

    table = [_COLUMNS, ["---"] * len(_COLUMNS)]
    for workload, sides in by_workload.items():
        first = next(iter(sides.values()))
        table += [[workload, side, *_cells(figures, first)] for side, figures in sides.items()]
    counts = Counter(result["status"] for result in results.values())
    lines = [f"\n{content['machine']}.\n", *(f"| {' | '.join(row)} |" for row in table if by_workload), ""]
    lines.append(", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped")) + ".")
    lines += [f"- {each['status']}: {name}" for name, each in results.items() if each["status"] != "passed"]
    return "\n".join(lines)


def _cells(figures: dict[str, Any], first: dict[str, Any]) -> list[str]:
    speeds = figures["tokens_per_second"]
    return [
        f"{median(speeds):,.0f} ({min(speeds):,.0f}-{max(speeds):,.0f})",
        f"{median(speeds) / median(first['tokens_per_second']):.2f}",
        f"{figures['peak_bytes'] / 2**30:.1f}",
        f"{figures['peak_bytes'] / first['peak_bytes']:.2f}",
        f"{figures['busy_share']:.0%}",
    ]
