"""Only trainer_ext/upstream/ names private parts of transformers, accelerate, peft and TRL, and it lists them all."""

import ast
import functools
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from ranks import ROOT

from trainer_ext.upstream.parts import NAMED_IN_STRATEGIES, PARTS

LIBRARIES = ("transformers", "accelerate", "peft", "trl")
# What their docs show. Anything else comes through upstream/internals.py.
DOCUMENTED_MODULES = {
    *LIBRARIES,
    *("accelerate.utils", "accelerate.data_loader", "transformers.utils", "transformers.training_args"),
    *("transformers.trainer_utils", "transformers.trainer_callback"),
    *("transformers.masking_utils", "transformers.modeling_utils"),  # for the registries of masks and attention
}
ROOM = ROOT / "trainer_ext" / "upstream"
SOURCES = {path: path.read_text() for each in ("trainer_ext", "strategies") for path in (ROOT / each).rglob("*.py")}
LISTED = {name for parts in PARTS.values() for part in parts for name in (part.name, *part.parameters)}
# TRL's running metrics are saved and restored where a trainer has them, so a missing one breaks nothing.
# Likewise its question whether to multiply labelled tokens alone, and the methods whose overrides see the whole model.
OPTIONAL = {"_stored_metrics", "_use_triton", "_clip_grad_norm", "_get_grad_norm"}
# These are `Overlay`'s, FSDP2's and DTensor's, and by chance those libraries' too.
NAMESAKES = {"_target", "_pre_forward", "_spec"}
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
DEFINITION = re.compile(r"(?:def |class |\n *|\.)(_[a-zA-Z]\w*) *[(:=]")


@functools.cache
def their_names():
    """The private names that those libraries define, but for those of single models and of torch and Python."""
    folders = [Path(spec.origin).parent for spec in map(importlib.util.find_spec, LIBRARIES) if spec]
    files = [file for folder in folders for file in folder.rglob("*.py") if "models" not in file.parts]
    names = {name for file in files for name in DEFINITION.findall(file.read_text())}
    common = [*dir(torch.nn.Linear(1, 1)), *dir(torch.Tensor), *dir(torch), "_asdict", "_replace", "_exit"]
    return (names | LISTED) - set(common) - NAMESAKES


def private_names(node):
    match node:
        case ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.alias(name=name) | ast.keyword(arg=name):
            pass
        case ast.Constant(value=str(name)):
            pass
        case _:
            return []
    return [name] if name and PRIVATE.fullmatch(name) else []


def defined_in(tree):
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def inherited_by(cls):
    """The private names in the source of a class's bases from those libraries."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in LIBRARIES]
    files = {importlib.import_module(base.__module__).__file__ for base in bases}
    return {name for file in files for name in DEFINITION.findall(Path(file).read_text())}


def foreign_names(source, module=None):
    """A name that the file defines is its own, unless one of its classes inherits that name."""
    tree = ast.parse(source)
    classes = [getattr(module, node.name, object) for node in tree.body if isinstance(node, ast.ClassDef)]
    own = defined_in(tree) - {name for cls in classes for name in inherited_by(cls)}
    return ({name for node in ast.walk(tree) for name in private_names(node)} - own) & their_names()


def undocumented_imports(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
    return {name for name in modules if name.partition(".")[0] in LIBRARIES} - DOCUMENTED_MODULES


def module_of(path):
    """Only those whose classes may inherit from the libraries."""
    is_needed = path.is_relative_to(ROOT / "trainer_ext") and "\nclass " in SOURCES[path]
    return importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)) if is_needed else None


def test_no_other_file_names_a_private_part():
    found = {}
    for path, source in SOURCES.items():
        if not path.is_relative_to(ROOM):
            allowed = NAMED_IN_STRATEGIES if path.is_relative_to(ROOT / "strategies") else set()
            found[str(path)] = (foreign_names(source, module_of(path)) - allowed) | undocumented_imports(source)
    assert not {path: names for path, names in found.items() if names}


def test_the_room_lists_each_part_that_it_names():
    named = {name for path in ROOM.rglob("*.py") for name in foreign_names(SOURCES[path], module_of(path))}
    assert (named | NAMED_IN_STRATEGIES) - LISTED == OPTIONAL & named


def test_the_exceptions_for_strategies_are_all_in_use():
    sources = [source for path, source in SOURCES.items() if path.is_relative_to(ROOT / "strategies")]
    assert {name for source in sources for name in foreign_names(source)} == NAMED_IN_STRATEGIES


def test_no_other_file_knows_their_versions():
    asks = re.compile(rf"\b({'|'.join(LIBRARIES)})\.__version__")
    assert not [path for path, source in SOURCES.items() if asks.search(source) and not path.is_relative_to(ROOM)]


@pytest.mark.parametrize(
    "source",
    [
        "trainer._globalstep_last_logged = 0",
        "getattr(model, '_tied_weights_keys', None)",
        "from transformers.utils import _LazyModule",
        "from transformers.core_model_loading import Transpose",
        "trainer.save_model(_internal_call=True)",
        "from transformers import Trainer\nclass Ours(Trainer):\n    def _save_rng_state(self, folder): ...",
    ],
)
def test_a_planted_use_is_found(source):
    module = type(re)("planted")
    if "class " in source:
        exec(source, vars(module))
    assert foreign_names(source, module) | undocumented_imports(source)
