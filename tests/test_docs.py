"""The examples in the README and in docs/, found afresh on each run, so that a new one is tested too.

Python and diff blocks run on real ranks, with a tiny model under each model's name. They may use trainer_ext's names
and transformers' classes without an import, and those in `given_names`. Every block runs: one that needs any other
name, or that has `...` for a function's body, fails.

Of the `trainer-ext` commands, the quick ones run, and must print what a console block shows. For the others, which
their own tests run, the flags are parsed and the layout is checked against the number of ranks.
"""

import ast
import builtins
import functools
import importlib
import inspect
import math
import os
import re
import shlex
import symtable
import textwrap
from pathlib import Path
from typing import NamedTuple

import datasets
import parity
import pytest
import torch
import transformers
from ranks import ROOT, run_ranks
from recipe_models import save_tiny_model

pytest.importorskip("trl")  # without it, the DPO recipe exits as it is imported

import trainer_ext
from recipes.__main__ import find_script
from recipes.common import settings as settings_module
from recipes.common.images import ImageSettings
from recipes.dpo import DpoSettings
from recipes.grpo import GrpoSettings
from recipes.lora import LoraSettings
from trainer_ext import cli
from trainer_ext.config.options import ParallelOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    place: str
    language: str
    text: str


def blocks(*languages):
    """By the first word after the fence, so that no word after it can hide a block."""
    found = []
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for match in re.finditer(r"^ *```(.*?)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL):
            language = match[1].partition(" ")[0]
            if language in languages:
                found.append(
                    Block(
                        f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}", language, textwrap.dedent(match[2])
                    )
                )
    return pytest.mark.parametrize("block", found, ids=lambda block: block.place)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


def given_names(folder):
    """What an example may take for granted, each as a function that makes it."""
    ids = torch.randint(2, 258, (4, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row.clone()} for row in ids]
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])

    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)

    def trainer():
        args = trainer_ext.AutoParallelArguments("out", save_strategy="no")
        return trainer_ext.AutoParallelTrainer(model=model(), args=args, train_dataset=data, eval_dataset=data)

    return {
        "torch": lambda: torch,
        "transformers": lambda: transformers,
        "trainer_ext": lambda: trainer_ext,
        "model": model,
        "trainer": trainer,
        "MyTrainer": lambda: type("MyTrainer", (trainer_ext.AutoParallelTrainer,), {}),
        "tokenizer": lambda: transformers.AutoTokenizer.from_pretrained(folder),
        "data": lambda: data,
        "pairs": lambda: datasets.Dataset.from_list([{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}] * 4),
        "images": lambda: [{"pixel_values": torch.linspace(0, 1, 3072).view(3, 8, 128), "labels": 1}] * 2,
        "AutoModelForImageClassification": lambda: type(
            "Tiny", (), {"from_pretrained": lambda _: transformers.ResNetForImageClassification(resnet)}
        ),
    }


def free_names(source):
    module = symtable.symtable(source, "example", "exec")
    defined = {each.get_name() for each in module.get_symbols() if each.is_assigned() or each.is_imported()}
    tables, used = [module], set()
    for table in tables:
        tables += table.get_children()
        used |= {each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global()}
    return used - defined - set(dir(builtins))


def run_example(source, place, model_folder):
    given = given_names(model_folder)
    scope = {"__name__": "__main__"}
    for name in free_names(source):
        owner = next((each for each in (trainer_ext, parity, transformers) if name in dir(each)), None)
        assert name in given or owner, f"{place} uses {name}. Define it there, or add it to `given_names`."
        scope[name] = given[name]() if name in given else getattr(owner, name)
    exec(compile(source, place, "exec"), scope)


def run_example_on_rank(folder, *example):
    os.chdir(folder)
    # These are the ranks that `launch` would start.
    trainer_ext.launch = lambda function, *args, nproc, **kwargs: [function(*args, **kwargs)]
    run_example(*example)


def count_ranks(source):
    """The fewest on which every axis that the example names is at work."""
    if not re.search(r'Arguments\(|Config\("out"|\btrainer\.', source):
        return 1
    degrees = {axis: int(degree) for axis, degree in re.findall(r"(\w+)_parallel_degree=(\d+)", source)}
    num_expert_ranks = degrees.pop("expert", 1)  # it takes its ranks from the other axes
    if "sharding=" in source:
        degrees.setdefault("sharding", 2)
    return max(2, math.prod(degrees.values()), num_expert_ranks)


@blocks("python", "py", "diff")
def test_python(block, tiny_model, tmp_path, monkeypatch):
    source = block.text
    if block.language == "diff":
        source = "\n".join(line[1:] for line in source.splitlines() if not line.startswith("-"))
    for node in ast.walk(ast.parse(source, block.place)):
        assert not (isinstance(node, ast.FunctionDef) and ast.unparse(node.body[-1]) == "..."), "Give it a body."

    if "expert_parallel_degree" in source:
        experts = {"num_experts": count_ranks(source), "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        tiny_model = save_tiny_model(tmp_path / "experts", "qwen3_moe", num_hidden_layers=1, **experts)
    # A folder takes precedence over the hub.
    for name in set(re.findall(r'(?:from_pretrained|load_lazily|plan|check|Trainer)\(\s*"([^"]+)"', source)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).symlink_to(tiny_model)
    if re.search(r"\b(check|assert_matches_reference)\(", source):  # these start their own ranks
        monkeypatch.chdir(tmp_path)
        run_example(source, block.place, tiny_model)
    else:
        run_ranks(count_ranks(source), run_example_on_rank, tmp_path, source, block.place, tiny_model)


def check_recipe(words, num_ranks):
    """As `parse_settings` does, short of starting the ranks."""
    script = find_script(words[0] if words and not words[0].startswith("-") else None).name
    classes = {"lora.py": LoraSettings, "dpo.py": DpoSettings, "grpo.py": GrpoSettings}
    settings_class = (classes | {"classify_images.py": ImageSettings}).get(script, settings_module.Settings)
    _, values = settings_module.read_values(settings_class, words)
    options = ParallelOptions(**{name: value for name, value in values.items() if name in vars(ParallelOptions())})
    if num_ranks:
        assert options.resolve(num_ranks).world_size == num_ranks


def take_count(words, *flags):
    for flag in set(flags) & set(words):
        count = words.pop(words.index(flag) + 1)
        words.remove(flag)
        return int(count)
    return None


def run_command(words, monkeypatch):
    """Says whether it ran in full."""
    if "-m" in words and words[words.index("-m") + 1] == "recipes":
        check_recipe(words[words.index("-m") + 2 :], None)
    elif words[:2] in (["trainer-ext", "train"], ["trainer-ext", "check"]) and not any("--help" in w for w in words):
        num_ranks = take_count(words, "--nproc", "--world-size")
        check_recipe([word for word in words[2:] if word != "--dry-run"], num_ranks)
    elif words[0] == "trainer-ext":
        slow = {"plan": "planner.planning.plan", "export": "checkpoints.export.export_checkpoint"}.get(words[1])
        if slow:
            module, _, name = f"trainer_ext.{slow}".rpartition(".")
            function = getattr(importlib.import_module(module), name)
            monkeypatch.setattr(f"{module}.{name}", functools.partial(bind_and_stop, function))
        try:
            cli.main(words[1:])
        except SystemExit as stop:
            assert not stop.code
        return not slow
    return False


def bind_and_stop(function, *args, **kwargs):
    inspect.signature(function).bind(*args, **kwargs)
    raise SystemExit


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # this file imports what the command then starts
@blocks("sh", "bash", "console")
def test_commands(block, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["trainer-ext"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    text = block.text.replace("\\\n", " ")
    steps = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if block.language == "console" else text.splitlines()
    for step in steps:
        command, _, shown = step.partition("\n")
        if not re.search(r"^cat |^trainer-ext | -m recipes", command):
            continue
        words = shlex.split(re.split(r" [>|] ", command)[0], comments=True)
        if words[0] == "cat":
            Path(words[1]).write_text(shown, encoding="utf-8")
        elif run_command(words, monkeypatch) and shown:
            assert "".join(capfd.readouterr()) == shown


@blocks("yaml")
def test_settings(block, tmp_path):
    (tmp_path / "my.yaml").write_text(block.text, encoding="utf-8")
    check_recipe([str(tmp_path / "my.yaml")], None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]
