"""The `trainer-ext` command. Only the chosen subcommand is imported, so help never waits for torch."""

import argparse
import importlib
import importlib.metadata
import signal
import sys

# Each is a module of this package with a `main(argv)`.
SUBCOMMANDS = {
    "train": "fine-tune a model from a recipe or a YAML file",
    "recipes": "list the recipes, or print the settings of one",
    "export": "turn a checkpoint into a folder that from_pretrained loads",
    "data": "print the rows of a file as training will read them",
    "plan": "choose a layout for a model and a cluster, from its configuration alone",
    "check": "compare a layout with one process on a small model, or dry-run it at full size",
    "schedule": "prove a pipeline schedule free of deadlock, and draw it",
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="trainer-ext",
        description="Data, sharding, tensor, context, expert and pipeline parallelism for Hugging Face's Trainer.",
        epilog="To start: trainer-ext train gpt2 --nproc 2 --pipeline_parallel_degree 2",
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("trainer-ext"))
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    try:
        importlib.import_module(f"{__name__}.{command}").main(argv[1:])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
