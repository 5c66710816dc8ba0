"""`trainer-ext data`: print a file's rows as training will read them, one JSON object a line."""

import argparse
import dataclasses
import json
import signal
import sys

from recipes.common.files import ReadingSettings, file_rows
from recipes.common.mistakes import plain_errors
from recipes.common.tally import Tally


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext data",
        description="Print the rows of a file as training will read them, one JSON object a line.",
    )
    parser.add_argument("file", help="a txt, jsonl, json, csv, tsv or parquet file")
    for field in dataclasses.fields(ReadingSettings):
        spellings = dict.fromkeys([f"--{field.name}", f"--{field.name.replace('_', '-')}"])
        parser.add_argument(*spellings, default=field.default, **field.metadata)
    options = vars(parser.parse_args())

    tally = Tally()
    for _, row in file_rows(options.pop("file"), ReadingSettings(**options), tally):
        # JSON is UTF-8 in any locale.
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n")
    sys.stdout.flush()
    print(f"Rows read: {tally.num_rows:,}", *tally.lines(), sep="\n  ", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    with plain_errors():
        main()
