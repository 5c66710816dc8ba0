import argparse
import functools
import math
import os
import runpy
import sys

from strategies.mesh.layout import Layout
from trainer_ext.cli._modules import MAX_LOCAL_RANKS, start_module
from trainer_ext.config.options import ParallelOptions


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext check",
        usage="%(prog)s RECIPE [--nproc N | --dry-run --world-size N] [--SETTING VALUE ...]",
        description="Takes what `train` takes. It shrinks the model, trains a few steps on the layout and in one "
        "process, and compares every gradient. The exit status is 1 if they differ.",
        epilog="Example: %(prog)s llama --nproc 4 --tensor_parallel_degree 2 --sharding stage2",
        allow_abbrev=False,
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="local ranks (default: the fewest for the layout)")
    parser.add_argument(
        "--dry-run", "--dry_run", action="store_true", help="build three ranks at full size, without weights"
    )
    parser.add_argument("--world-size", "--world_size", type=int, metavar="N", help="the ranks of a dry run")
    parser.add_argument("--device", default="h100", help="the GPU of a dry run, as in `plan` (default: h100)")
    parser.add_argument("--memory-gb", "--memory_gb", type=float, metavar="G", help="its memory in GiB, if another")
    options, words = parser.parse_known_args(argv)
    if not words:
        parser.error("name a recipe or a YAML file.")
    if options.dry_run != (options.world_size is not None) or (options.dry_run and options.nproc is not None):
        parser.error("give either --nproc N, or --dry-run with --world-size N.")
    if any(count is not None and count < 1 for count in (options.nproc, options.world_size)):
        parser.error("the number of ranks must be 1 or more.")
    if options.memory_gb is not None and not 0 < options.memory_gb < math.inf:
        parser.error("--memory-gb must be a number above 0.")
    if "LOCAL_RANK" in os.environ:
        parser.error("check starts its own ranks. Run it without a launcher.")

    sys.argv[1:] = words
    settings = runpy.run_module("recipes.common.commands.check_settings", run_name="__main__")["settings"]
    from trainer_ext.checking.scripts import check_recipe, dry_run_recipe
    from trainer_ext.planner.devices import adjusted, find_device
    from trainer_ext.runtime.launcher import RankFailure

    start = functools.partial(_start, words)
    try:
        if options.dry_run:
            device = adjusted(find_device(options.device), options.memory_gb, None, None)
            print(dry_run_recipe(start, settings, options.world_size, device))
            return
        nproc = options.nproc or _fewest_ranks(settings)
        if nproc > MAX_LOCAL_RANKS:
            raise ValueError(f"{nproc:,} ranks are too many for one machine. Lower the degrees, or use --dry-run.")
        verdict = check_recipe(start, settings, nproc)
    except RankFailure as failure:
        sys.exit(str(failure))
    except ValueError as error:
        sys.exit(f"error: {error}")
    print(verdict)
    sys.exit(0 if verdict else 1)


def _start(words: list[str], flags: list[str]) -> None:
    start_module("recipes", [*words, *flags])


def _fewest_ranks(settings: dict) -> int:
    degrees = {axis: settings.get(f"{axis}_parallel_degree", -1) for axis in Layout.declared_axes()}
    degrees["context"] = max(degrees["context"], settings.get("sep_parallel_degree", -1))
    if degrees["sharding"] == -1 and ParallelOptions(sharding=settings.get("sharding")).shards:
        degrees["sharding"] = 2
    num_stages = max(degrees.pop("pipeline"), 1)
    stage_size = math.prod(max(degree, 1) for degree in degrees.values())
    return max(2, num_stages * math.lcm(stage_size, max(settings.get("expert_parallel_degree", 1), 1)))
