"""Recipes sit above this package, so the command starts them as programs and never imports them."""

import runpy
import sys

MAX_LOCAL_RANKS = 256  # each is an interpreter with torch, so a slip of the hand could exhaust the machine


def start_module(name: str, argv: list[str]) -> None:
    """Like `python -m name *argv`, in this process."""
    sys.argv[1:] = argv
    runpy.run_module(name, run_name="__main__")
