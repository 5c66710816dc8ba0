import argparse
import os
import sys

from trainer_ext.cli._modules import start_module


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext train",
        usage="%(prog)s RECIPE [--nproc N] [--SETTING VALUE ...]",
        description="RECIPE is a name from `trainer-ext recipes`, or a YAML file. Any setting can follow as "
        "a flag, which wins over the file. `%(prog)s RECIPE --help` lists them all.",
        epilog="Example: %(prog)s llama --nproc 2 --sharding stage3 --train_file notes.txt --output_dir out",
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="local ranks to start (default: 1)")
    options, settings = parser.parse_known_args(argv)
    if settings in ([], ["-h"], ["--help"]):
        parser.print_help()
        sys.exit(0 if settings else 2)
    if options.nproc is not None and options.nproc < 1:
        parser.error(f"--nproc {options.nproc} is not a number of ranks. Pass 1 or more.")
    if options.nproc is not None and "LOCAL_RANK" in os.environ:
        parser.error("a launcher has started the ranks already. Leave out --nproc.")

    if options.nproc in (None, 1) or {"-h", "--help"} & set(settings):
        start_module("recipes", settings)
        return
    from trainer_ext.runtime.launcher import RankFailure, launch

    try:
        launch(start_module, "recipes", settings, nproc=options.nproc)
    except RankFailure as failure:
        sys.exit(str(failure))
