import argparse
import sys


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext export",
        description="Turn a checkpoint of any layout into a folder that from_pretrained loads. It takes one "
        "process, and memory for the largest tensor.",
    )
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or a URL, such as out/checkpoint-500")
    parser.add_argument("out", metavar="OUT", help="the folder or URL to write")
    parser.add_argument("--max-shard-size", default="5GB", metavar="SIZE", help="of each file (default: 5GB)")
    options = parser.parse_args(argv)
    from trainer_ext.checkpoints.export import export_checkpoint
    from trainer_ext.weights.remote import locate

    try:
        out = locate(options.out)
        export_checkpoint(locate(options.checkpoint), out, options.max_shard_size)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {out}")
