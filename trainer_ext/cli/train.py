import argparse
import os
import sys

from trainer_ext.cli._modules import MAX_LOCAL_RANKS, start_module

_HELP = """\
RECIPE is a name from `trainer-ext recipes`, or a YAML file. A flag wins over the file.

what to train:
  --model_name_or_path NAME        a model on the hub, or a folder
  --train_file FILE                txt, jsonl, json, csv, tsv or parquet
  --max_length N                   the most tokens in a sequence
  --output_dir FOLDER              for the model and its checkpoints

how long, and how fast:
  --max_steps N                    -1 trains for --num_train_epochs
  --learning_rate RATE
  --per_device_train_batch_size N  rows in a micro-batch
  --gradient_accumulation_steps N  micro-batches in a step
  --bf16 true                      compute in bfloat16

the layout (`trainer-ext plan` suggests one):
  --sharding STAGE                 stage1, stage2 or stage3
  --tensor_parallel_degree N       ranks that split each layer
  --context_parallel_degree N      ranks that share each row's tokens
  --pipeline_parallel_degree N     ranks that share out the layers
  --activation_checkpointing true  recompute activations, to save memory
  --offload KINDS                  keep optimizer, parameters or activations in host memory"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext train",
        usage="%(prog)s RECIPE [--nproc N] [--SETTING VALUE ...]",
        description=_HELP,
        epilog="`%(prog)s RECIPE --help` adds that recipe's own settings, and --help-all lists every one.\n\n"
        "Example: %(prog)s llama --nproc 2 --sharding stage3 --train_file notes.txt --output_dir out",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("--nproc", type=int, metavar="N", help="local ranks to start (default: 1)")
    options, settings = parser.parse_known_args(argv)
    if settings in ([], ["-h"], ["--help"]):
        parser.print_help()
        sys.exit(0 if settings else 2)
    if options.nproc is not None and not 1 <= options.nproc <= MAX_LOCAL_RANKS:
        parser.error(
            f"--nproc {options.nproc} is not a number of local ranks. Pass 1 or more, up to {MAX_LOCAL_RANKS}."
        )
    if options.nproc is not None and "LOCAL_RANK" in os.environ:
        parser.error("a launcher has started the ranks already. Leave out --nproc.")

    if options.nproc in (None, 1) or {"-h", "--help", "--help-all", "--help_all"} & set(settings):
        start_module("recipes", settings)
        return
    from trainer_ext.runtime.launcher import RankFailure, launch

    try:
        launch(start_module, "recipes", settings, nproc=options.nproc)
    except RankFailure as failure:
        sys.exit(str(failure))
