"""The site, and the examples in the README and in docs/. They are found afresh, so that a new one is tested too.

Python and diff blocks run on real ranks, with a tiny model under each model's name. They may use trainer_ext's names
and transformers' classes without an import, and those in `given_names`. Every block runs: one that needs any other
name, or that has `...` for a function's body, fails. test_tutorials.py runs the tutorials' scripts.

Commands run too, and must print what a console block shows. Those that train, plan or install run as wide tests, and
otherwise only their flags are checked. `make` is only asked what it would do. A block that says "needs GPUs" gets
only those checks, and a check of its syntax.
"""

import ast
import builtins
import dataclasses
import functools
import importlib
import inspect
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import symtable
import sys
from pathlib import Path

import datasets
import mkdocs.commands.build
import mkdocs.config
import object_store
import parity
import pytest
import torch
import torch.distributed.run
import transformers
from doc_blocks import PAGES, TUTORIALS, assert_shown, blocks_of
from ranks import ROOT, run_ranks
from recipe_models import save_tiny_model
from test_released import METHODS

pytest.importorskip("trl")  # without it, the DPO recipe exits as it is imported

import trainer_ext
import trainer_ext.trl
from recipes.__main__ import find_script
from recipes.common import settings as settings_module
from recipes.common.images import ImageSettings
from recipes.dpo import DpoSettings
from recipes.grpo import GrpoSettings
from recipes.lora import LoraSettings
from trainer_ext import cli
from trainer_ext.config.options import ParallelOptions

BLOCKS = [block for page in PAGES for block in blocks_of(page) if page not in TUTORIALS or block.language == "sh"]
LANGUAGES = {"python", "diff", "sh", "bash", "console", "yaml", "json", "text"}  # text is output, or a map of files
LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


def blocks(*languages, where=lambda block: True):
    found = [block for block in BLOCKS if block.language in languages and where(block)]
    return pytest.mark.parametrize("block", found, ids=lambda block: block.place)


def test_every_block_is_of_a_kind_that_is_tested():
    assert [block.place for block in BLOCKS if block.language not in LANGUAGES] == []
    for page in TUTORIALS:
        assert {block.language for block in blocks_of(page)} == {"sh", "python", "diff", "console"}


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


@blocks("python", "diff")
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


def check_command(words, monkeypatch):
    """Says whether it ran in full."""
    match words:
        case ["torchrun", *_, "train.py"]:
            torch.distributed.run.parse_args(words[1:])
        case ["torchrun", "--nproc-per-node", count, "-m", "recipes", *settings]:
            check_recipe(settings, int(count))
        case ["trainer-ext", "train" | "check", *settings]:
            num_ranks = take_count(settings, "--nproc", "--world-size")
            check_recipe([word for word in settings if word != "--dry-run"], num_ranks)
        case ["trainer-ext", command, *_]:
            slow = {"plan": "planner.planning.plan", "export": "checkpoints.export.export_checkpoint"}.get(command)
            if slow:
                module, _, name = f"trainer_ext.{slow}".rpartition(".")
                function = getattr(importlib.import_module(module), name)
                monkeypatch.setattr(f"{module}.{name}", functools.partial(bind_and_stop, function))
            try:
                cli.main(words[1:])
            except SystemExit as stop:
                assert not stop.code
            return not slow
        case ["pip", "install", target]:
            extras = re.fullmatch(r"\.(?:\[(.*)\])?", target)[1]
            assert all(f"\n{name} =\n" in (ROOT / "setup.cfg").read_text() for name in re.findall(r"\w+", extras or ""))
        case ["make", *targets]:
            subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
        case _:
            pytest.fail(f"Nothing tests the command {words}.")
    return False


def bind_and_stop(function, *args, **kwargs):
    inspect.signature(function).bind(*args, **kwargs)
    raise SystemExit


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")  # this file imports what the command then starts
@blocks("sh", "console")
def test_commands(block, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["trainer-ext"])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for command, shown in block.commands():
        words = shlex.split(command, comments=True)
        if words[0] == "cat":
            Path(words[1]).write_text(shown, encoding="utf-8")
        elif check_command(words, monkeypatch) and shown:
            assert "".join(capfd.readouterr()) == shown


def is_slow(block):
    return "needs GPUs" not in block.text and re.search(r"trainer-ext (train|check|plan)|pip install", block.text)


@pytest.mark.wide
@blocks("sh", "console", where=is_slow)
def test_slow_commands(block, tiny_model, tmp_path, monkeypatch, request):
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        shutil.copytree(tiny_model, tmp_path / name)
    llama = transformers.LlamaConfig(**LLAMA_3_8B, max_position_embeddings=8192, architectures=["LlamaForCausalLM"])
    llama.save_pretrained(tmp_path / "meta-llama/Meta-Llama-3-8B")
    (tmp_path / "notes.txt").write_text("".join(f"Note {number} is short.\n" for number in range(200)))
    monkeypatch.setattr(os, "environ", dict(os.environ))  # which `use_s3` changes
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if "s3://" in block.text:
        server = object_store.S3Server()
        request.addfinalizer(server.stop)
        object_store.use_s3(server.port)

    for command, shown in block.commands():
        words, folder = shlex.split(command.replace("my-bucket", object_store.BUCKET), comments=True), tmp_path
        if words[0] == "make":
            continue
        if words[0] == "pip":  # from a copy and beside the environment, so that neither changes
            folder = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "build", "out"))
            words += ["--no-deps", "--no-build-isolation", "--target", str(tmp_path / "installed")]
        done = subprocess.run(words, cwd=folder, env=os.environ, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert_shown(shown.splitlines(), done.stdout, rel=0.05)


@blocks("bash")
def test_scripts_for_a_cluster(block):
    assert "needs GPUs" in block.text
    subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)


@blocks("yaml")
def test_settings(block, tmp_path):
    (tmp_path / "my.yaml").write_text(block.text, encoding="utf-8")
    check_recipe([str(tmp_path / "my.yaml")], None)


@blocks("json")
def test_the_index_has_the_keys_of_a_real_one(block):
    real = json.loads((ROOT / "tests/fixtures/checkpoint-v2/shards/model.json").read_text())
    (shown,) = json.loads(block.text)
    assert shown.keys() == real[0].keys()
    assert next(iter(shown["tensors"].values())).keys() == next(iter(real[0]["tensors"].values())).keys()


def test_troubleshooting_quotes_real_messages():
    sources = (path.read_text() for package in ("trainer_ext", "strategies") for path in (ROOT / package).rglob("*.py"))
    strings = [node.value for each in sources for node in ast.walk(ast.parse(each)) if isinstance(node, ast.Constant)]
    messages = "\n".join(each for each in strings if isinstance(each, str))
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    quotes = set(re.findall(r"(?:^\| |\*\*)`([^`]+)`", page, re.MULTILINE)) - {"CUDA out of memory"}
    assert len(quotes) > 15
    assert {quote for quote in quotes if quote not in messages} == set()


def test_every_public_argument_is_described():
    trainer = trainer_ext.AutoParallelTrainer
    functions = [getattr(trainer_ext, name) for name in trainer_ext.__all__] + [trainer.named_weights]
    for function in filter(inspect.isfunction, functions):
        for name in inspect.signature(function).parameters.keys() - {"self"}:
            assert re.search(rf"\b{name}\b", function.__doc__), f"{function.__name__}'s docstring lacks {name}"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_site_builds_with_no_broken_link_and_finds_every_public_name(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    mkdocs.commands.build.build(mkdocs.config.load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path)))
    index = json.loads((tmp_path / "search" / "search_index.json").read_text())["docs"]
    reference = " ".join(f"{entry['title']} {entry['text']}" for entry in index if "/reference/" in entry["location"])
    upstream = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    fields = {field.name for field in dataclasses.fields(trainer_ext.AutoParallelArguments)} - upstream
    names = {*trainer_ext.__all__, *trainer_ext.trl.__all__[1::2], *fields, *cli.SUBCOMMANDS, *METHODS.split()}
    assert names - set(re.findall(r"\w+", reference)) == set()
