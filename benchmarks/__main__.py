"""Runs benchmarks, and writes each one's tables into docs/benchmarks.md. Use an idle machine."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
NAMES = ["throughput", "ragged", "counts", "memory", "overlap", "context", "turns", "inference", "experts", "conv"]
NAMES += ["posttraining", "balance"]
VARIANTS = {"ragged": ("throughput", "--ragged"), "turns": ("overlap", "--of", "context")}


def run(name: str, *arguments: str) -> str:
    """What the benchmark prints. A failure leaves the page as it was."""
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    lines = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode:
        sys.exit(f"The benchmark {name} failed, so the page is unchanged.")
    return "".join(lines)


def publish(name: str, tables: str) -> None:
    page, opening, closing = DOCS / "benchmarks.md", f"<!-- {name} -->", f"<!-- /{name} -->"
    marked = f"{opening}\n{tables.strip()}\n{closing}"
    text, count = re.subn(f"{opening}.*?{closing}", lambda _: marked, page.read_text(), flags=re.DOTALL)
    if count != 1:
        sys.exit(f"{page} must hold one pair of {opening} and {closing}.")
    page.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    for name in parser.parse_args().only:
        publish(name, run(*VARIANTS.get(name, [name])))


if __name__ == "__main__":
    main()
