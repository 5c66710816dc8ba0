"""`trainer-ext data`: print a file's rows as training will read them, or the text of them that a model will learn."""

import argparse
import dataclasses
import json
import signal
import sys
from collections.abc import Iterable

from recipes.common.files import ReadingSettings, file_rows
from recipes.common.mistakes import plain_errors, refuse
from recipes.common.printing import printable
from recipes.common.rows.columns import PlacedRow
from recipes.common.tally import Tally


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="trainer-ext data",
        description="Print the rows of a file as training will read them, one JSON object a line. "
        "With --tokenizer, print the text that the model will see, and mark what it will learn.",
    )

    def add_flag(name: str, *aliases: str, **options: object) -> None:
        spellings = [f"--{spelling}" for each in (name, *aliases) for spelling in (each, each.replace("_", "-"))]
        parser.add_argument(*dict.fromkeys(spellings), **options)  # type: ignore[arg-type]

    parser.add_argument("file", help="a txt, jsonl, json, csv, tsv or parquet file")
    for field in dataclasses.fields(ReadingSettings):
        add_flag(field.name, default=field.default, **field.metadata)
    add_flag("pairs", action="store_true", help="read chosen and rejected answers, as the dpo recipe does")
    add_flag("tokenizer", "model_name_or_path", help="a model's name on the hub, or a folder")
    add_flag("chat_template", help="a Jinja file, or a model whose chat template to use")
    add_flag("max_length", type=int, help="the most tokens in one sequence; by default, no limit")
    add_flag("trust_remote_code", action="store_true", help="run the code in the tokenizer's repository")
    options = parser.parse_args()
    is_tokenising = options.chat_template or options.max_length is not None or options.trust_remote_code
    refuse(
        {
            "--chat_template, --max_length and --trust_remote_code need a --tokenizer.": (
                is_tokenising and not options.tokenizer
            ),
            f"--max_length {options.max_length} leaves nothing to predict. Use 2 or more.": (
                options.max_length is not None and options.max_length < 2
            ),
        }
    )
    return options


def print_json(rows: Iterable[PlacedRow]) -> None:
    for _, row in rows:
        line = printable(json.dumps(row, ensure_ascii=False, default=str))
        sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")  # JSON is UTF-8 in any locale


def print_learned_text(rows: Iterable[PlacedRow], options: argparse.Namespace, tally: Tally) -> None:
    # These import transformers, which takes seconds.
    from recipes.common.tokens import RowTokenizer
    from recipes.common.tokens.loading import load_tokenizer
    from recipes.common.tokens.preview import Preview

    tokenizer = load_tokenizer(options.tokenizer, options.chat_template, options.trust_remote_code)
    row_tokenizer = RowTokenizer(tokenizer, options.max_length or sys.maxsize - 1)
    preview = Preview(tokenizer, sys.stdout)
    print(f"Below, {preview.legend()}.")
    for place, row in rows:
        for title, sequence in row_tokenizer.titled_sequences(place, row, tally):
            print(f"--- {printable(title)}", preview.text(sequence), sep="\n")


def main() -> None:
    options = parse_options()
    settings = ReadingSettings(
        **{each.name: getattr(options, each.name) for each in dataclasses.fields(ReadingSettings)}
    )
    tally = Tally()
    rows = file_rows(options.file, settings, tally, as_pairs=options.pairs)
    if options.tokenizer:
        print_learned_text(rows, options, tally)
    else:
        print_json(rows)
    sys.stdout.flush()
    print(f"Rows read: {tally.num_rows:,}", *tally.lines(), sep="\n  ", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    with plain_errors():
        main()
