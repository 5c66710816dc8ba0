"""MkDocs hooks. They lay the site out as the repository is, and fill the reference's tables from the code."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Iterable
from pathlib import Path
from unittest import mock

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from transformers import TrainingArguments

from recipes.common.images import ImageSettings
from recipes.common.settings import Settings
from recipes.dpo import DpoSettings
from recipes.grpo import GrpoSettings
from recipes.lora import LoraSettings
from trainer_ext import AutoParallelArguments, cli
from trainer_ext.config.unsupported import RULES

ROOT = Path(__file__).parent.parent
CONTENTS = ["*.md", "LICENSE", "docs/**/*.md", "docs/images/*", "notebooks/*.ipynb", "recipes/[a-z]*.py"]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """So that one link works both in a clone and on the site, and the README is the home page."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT) for pattern in CONTENTS for path in sorted(ROOT.glob(pattern))]
    return Files(theme + [File(str(path), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths])


def on_page_markdown(markdown: str, **_: object) -> str:
    parts = {part.__name__: part for part in (arguments, refused_fields, commands, recipe_settings)}
    return re.sub(r"<!-- generated: (\w+) -->", lambda match: parts[match[1]](), markdown)


def arguments() -> str:
    return fields_table(AutoParallelArguments, inherited_from=TrainingArguments)


def refused_fields() -> str:
    return table(["field", "refused with", "why"], ([f"`{rule.field}`", rule.scope, rule.advice] for rule in RULES))


def commands() -> str:
    return "\n".join(f"## trainer-ext {name}\n\n```text\n{help_of(name)}```\n" for name in cli.SUBCOMMANDS)


def recipe_settings() -> str:
    sections = {
        "All text recipes": fields_table(Settings),
        "LoRA adds": fields_table(LoraSettings, inherited_from=Settings),
        "DPO adds": fields_table(DpoSettings, inherited_from=LoraSettings),
        "GRPO adds": fields_table(GrpoSettings, inherited_from=LoraSettings),
        "Images": fields_table(ImageSettings),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def help_of(command: str) -> str:
    printed = io.StringIO()
    # A subcommand may set sys.argv, as a program of its own would have it.
    with mock.patch("sys.argv", ["trainer-ext"]), contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    return printed.getvalue()


def fields_table(cls: type, inherited_from: type | None = None) -> str:
    inherited = {field.name for field in dataclasses.fields(inherited_from)} if inherited_from else set()
    fields = [field for field in dataclasses.fields(cls) if field.name not in inherited]
    return table(["name", "default", "meaning"], map(describe, fields))


def describe(field: dataclasses.Field) -> list[str]:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    choices = ", ".join(f"`{choice}`" for choice in field.metadata.get("choices", ()))
    return [f"`{field.name}`", f"`{default!r}`", field.metadata["help"] + (f" ({choices})" if choices else "")]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
