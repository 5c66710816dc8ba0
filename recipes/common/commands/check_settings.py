"""The few settings that `trainer-ext check` must know before a script starts. It leaves them in `settings`."""

import argparse
import dataclasses
import sys
from typing import Any

from recipes.common.files.settings_files import find_settings, read_settings, split_source
from recipes.common.mistakes import Mistake, plain_errors
from recipes.common.settings import Settings
from trainer_ext import AutoParallelArguments

_NUMBERS = [field.name for field in dataclasses.fields(AutoParallelArguments) if field.name.endswith("_degree")]


def read_check_settings(argv: list[str]) -> dict[str, Any]:
    """Only whether `pipeline_layers` and `auto_parallel` are there matters. The script judges all the values."""
    source, flags = split_source(argv)
    entries = read_settings(find_settings(source)) if source else {}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    values = {}
    for name in ("model_name_or_path", "sharding", "max_length", *_NUMBERS, "pipeline_layers", "auto_parallel"):
        parser.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), nargs="?", const="true")
        if name in entries and not entries[name].node.tag.endswith(":null"):
            values[name] = "given" if name == "pipeline_layers" else entries[name].text()
    given = vars(parser.parse_known_args(flags)[0])
    values |= {name: text for name, text in given.items() if text is not None}
    if not values.get("model_name_or_path"):
        raise Mistake("Name a model with --model_name_or_path, or start from a recipe.")
    numbers = {"max_length": Settings.max_length}
    for name in values.keys() & {"max_length", *_NUMBERS}:
        if not values[name].removeprefix("-").isdecimal():
            raise Mistake(f"{name}={values[name]} must be a whole number.")
        numbers[name] = int(values[name])
    return {**values, **numbers}


if __name__ == "__main__":
    with plain_errors():
        settings = read_check_settings(sys.argv[1:])
