"""A script's settings and its `AutoParallelArguments`, from a YAML file with flags on top."""

import argparse
import dataclasses
import os
import re
import sys
import textwrap
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import transformers
import yaml

from recipes.common.files import ReadingSettings
from recipes.common.files.settings_files import Entry, find_settings, read_settings, split_source
from recipes.common.mistakes import Mistake, did_you_mean, refuse
from trainer_ext import AutoParallelArguments

if typing.TYPE_CHECKING:
    from _typeshed import DataclassInstance

_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")  # YAML takes 1e-6 for text
_MAX_COUNT = 10**9
# What `--help` shows, beside the settings that a script adds to `Settings`.
_MAIN_SETTINGS = (
    *("model_name_or_path", "train_file", "validation_file", "dataset_name", "max_length", "output_dir"),
    *("max_steps", "num_train_epochs", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("bf16", "activation_checkpointing", "sharding", "tensor_parallel_degree", "pipeline_parallel_degree"),
    *("context_parallel_degree", "expert_parallel_degree", "offload", "auto_parallel", "save_steps"),
    *("resume_from_checkpoint", "use_cpu"),
)


def setting(default: Any, help: str, **options: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **options})


@dataclasses.dataclass
class Settings(ReadingSettings):
    model_name_or_path: str = setting("", "a causal language model: its name on the hub, or a folder")
    train_file: str | None = setting(None, "a txt, jsonl, json, csv, tsv or parquet file")
    validation_file: str | None = setting(None, "rows for the held-out loss")
    dataset_name: str | None = setting(None, "a data set on the hub or in a folder, in place of train_file")
    dataset_config_name: str | None = setting(None, "the configuration of dataset_name")
    train_split: str = setting("train", "the split of dataset_name to train on")
    validation_split: str | None = setting(None, "the split of dataset_name for the held-out loss")
    sample_data: str = setting("text", "what to train on when no data is given", choices=["text", "chat", "pairs"])
    streaming: bool = setting(False, "read and tokenise during training; needs max_steps")
    hold_out_every: int = setting(20, "without validation data, hold out one row in this many; 0 for none")
    max_eval_rows: int = setting(500, "the most rows that the held-out loss is taken on")
    max_length: int = setting(1024, "the most tokens in one sequence")
    packing: bool | None = setting(None, "several rows in a sequence; by default, if the model allows it")
    dtype: str | None = setting(
        None,
        "of the loaded weights; by default float32, but a frozen base as it is stored when training in bf16",
        choices=["float32", "bfloat16", "float16", "auto"],
    )
    attn_implementation: str | None = setting(None, "such as sdpa, eager or flash_attention_2")
    trust_remote_code: bool = setting(False, "run the code in the model's repository")
    chat_template: str | None = setting(None, "a Jinja file, or a model whose chat template to use")

    def __post_init__(self) -> None:
        problems = {
            "Name a model with --model_name_or_path, or start from a recipe.": not self.model_name_or_path,
            "train_file and dataset_name are both set. Keep one.": self.train_file and self.dataset_name,
            "validation_file and validation_split are both set. Keep one.": (
                self.validation_file and self.validation_split
            ),
            "dataset_config_name, train_split and validation_split need a dataset_name.": (
                not self.dataset_name
                and (self.dataset_config_name or self.validation_split or self.train_split != "train")
            ),
            f"max_length={self.max_length} leaves nothing to predict. Use 2 or more.": self.max_length < 2,
            f"max_eval_rows={self.max_eval_rows} must be 1 or more.": self.max_eval_rows < 1,
            f"hold_out_every={self.hold_out_every} must be 2 or more, or 0 to hold nothing out.": (
                self.hold_out_every < 0 or self.hold_out_every == 1
            ),
        }
        for name in ("max_length", "max_eval_rows", "hold_out_every"):
            value = getattr(self, name)
            problems[f"{name}={value} is too large. Use {_MAX_COUNT:,} or less."] = value > _MAX_COUNT
        refuse(problems)


SettingsT = TypeVar("SettingsT", bound="DataclassInstance")


def parse_settings(
    settings_class: type[SettingsT],
    argv: list[str] | None = None,
    make_arguments: Callable[[SettingsT, dict[str, Any]], AutoParallelArguments] | None = None,
) -> tuple[SettingsT, AutoParallelArguments]:
    """`argv`, by default the command line, is an optional recipe name or YAML file and then flags.

    `make_arguments` builds arguments of another class, from the settings and the fields that were given.
    """
    settings, values = read_values(settings_class, sys.argv[1:] if argv is None else argv)
    args = make_arguments(settings, values) if make_arguments else AutoParallelArguments(**values)

    transformers.logging.disable_progress_bar()  # training has the only bar
    if os.environ.get("LOCAL_RANK", "0") != "0":
        transformers.logging.set_verbosity_error()
    transformers.set_seed(args.seed)
    return settings, args


def read_values(settings_class: type[SettingsT], argv: list[str]) -> tuple[SettingsT, dict[str, Any]]:
    """The script's settings, and the fields of its arguments. Building those would join the other ranks."""
    source, flags = split_source(argv)
    parser = _Parser(settings_class, AutoParallelArguments)
    given = parser.values_of_flags(flags)
    values: dict[str, Any] = {"eval_on_start": True}
    if source:
        path = find_settings(source)
        entries = read_settings(path)
        entries.pop("script", None)
        values |= {"output_dir": str(Path("out", path.stem))} | parser.values_of_entries(entries)
    values |= given

    resume = values.get("resume_from_checkpoint")
    if isinstance(resume, str) and resume.lower() in ("true", "false"):
        values["resume_from_checkpoint"] = resume.lower() == "true" or None
    own = {field.name for field in dataclasses.fields(settings_class)}
    settings = settings_class(**{name: value for name, value in values.items() if name in own})
    return settings, {name: value for name, value in values.items() if name not in own}


class _Parser(transformers.HfArgumentParser):
    """Gives only the values that were set, so that the file's can go under the flags'."""

    def __init__(self, *classes: Any) -> None:
        self._types = {name: hint for each in classes for name, hint in typing.get_type_hints(each).items()}
        self._names = [field.name for each in classes for field in dataclasses.fields(each) if field.init]
        super().__init__(
            classes,
            prog="trainer-ext train RECIPE",
            usage="%(prog)s [--SETTING VALUE ...]",
            allow_abbrev=False,
            add_help=False,
        )
        self.add_argument("-h", "--help", action="store_true", default=argparse.SUPPRESS, help="the main settings")
        self.add_argument("--help-all", "--help_all", action="help", help="every setting")

    def format_main_settings(self) -> str:
        shared = {field.name for each in (Settings, AutoParallelArguments) for field in dataclasses.fields(each)}
        lines = [self.format_usage()]
        for name in dict.fromkeys([*_MAIN_SETTINGS, *(name for name in self._names if name not in shared)]):
            if action := self._option_string_actions.get(f"--{name}"):
                summary = re.split(r"\.(?: |$)", action.help or "")[0].replace("%%", "%")
                lines.append(f"  --{name:<29}{textwrap.shorten(summary, 86, placeholder=' ...')}")
        return "\n".join([*lines, "", "Every field of TrainingArguments is a flag too. --help-all lists them all."])

    def error(self, message: str) -> NoReturn:
        raise Mistake(message.removeprefix("argument "))

    def values_of_flags(self, flags: list[str]) -> dict[str, Any]:
        values, unknown = self._parse(flags)
        if values.pop("help", False):
            print(self.format_main_settings())
            self.exit()
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            name = flag.lstrip("-").replace("-", "_")
            hint = _our_name_for(name) or did_you_mean(name, map("--{}".format, self._names))
            raise Mistake(f"There is no flag {flag}.{hint or ' --help-all lists them.'}")
        if unknown:
            raise Mistake(f"{unknown[0]!r} belongs to no flag. The recipe goes first, then `--name value`.")
        return values

    def values_of_entries(self, entries: dict[str, Entry]) -> dict[str, Any]:
        values = {}
        for name, entry in entries.items():
            if name == "nproc":
                raise Mistake(f"{entry.place}: nproc belongs on the command line, as --nproc.")
            if name not in self._names:
                hint = _our_name_for(name) or did_you_mean(name, [*self._names, "extends", "script"])
                raise Mistake(f"{entry.place}: there is no setting {name!r}.{hint}")
            if not entry.node.tag.endswith(":null"):  # an empty value means the default
                values[name] = self._value(name, entry)
        return values

    def _value(self, name: str, entry: Entry) -> Any:
        """Scalars are read as flags are. YAML's own rules would make 1e-4 text and `no` False."""
        hint = self._types[name]
        kinds = {typing.get_origin(kind) or kind for kind in (hint, *typing.get_args(hint))}
        if isinstance(entry.node, yaml.MappingNode) and dict in kinds:
            return _plain(entry.node)
        if isinstance(entry.node, yaml.SequenceNode) and list in kinds:
            items = [entry._replace(node=node).text() for node in entry.node.value]
            if str in kinds or not items:
                return items
            flags = [f"--{name}", *items]
        else:
            flags = [f"--{name}={entry.text()}"]
        try:
            return self.values_of_flags(flags)[name]
        except Mistake as mistake:
            raise Mistake(f"{entry.place}: {name}: {str(mistake).partition(': ')[2] or mistake}") from None

    def _parse(self, flags: list[str]) -> tuple[dict[str, Any], list[str]]:
        unset = object()
        given = argparse.Namespace(**dict.fromkeys(self._names, unset))
        _, unknown = self.parse_known_args(flags, given)
        return {name: value for name, value in vars(given).items() if value is not unset}, unknown


def _our_name_for(name: str) -> str:
    advice = AutoParallelArguments.advice_on(name)
    return f" {advice}" if advice else ""


def _plain(node: yaml.Node) -> Any:
    """A nested value, for which no type is declared."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and not node.style and _EXPONENT.fullmatch(node.value):
        return float(node.value)
    return yaml.safe_load(yaml.serialize(node))
