"""A version of transformers that nobody tried either trains rightly, or is refused by the name of what it breaks."""

import dataclasses
import importlib
import importlib.util
import inspect
import logging
import os
import random
import re

import accelerate
import numpy as np
import pytest
import torch
import torch.distributed as dist
from parity import PP2, STAGE3, TP2, Script, assert_matches_reference, assert_refused, tiny_model
from ranks import ROOT, run_ranks
from transformers import Trainer

import trainer_ext
from trainer_ext.training import step_check
from trainer_ext.upstream import checks, versions
from trainer_ext.upstream.parts import Feature

SAVING = {"save_strategy": "steps", "save_steps": 1}


def pretend_a_new_release():
    importlib.import_module("transformers").__version__ = "5.99.0"  # a pickled module would arrive as a copy


def planted(*plants, **fields):
    """A script on a release of transformers that is yet to come. The reference runs on today's."""

    class Planted(Script):
        def trainer(self, layout, folder):
            if layout is not None and versions.version_of("transformers") != "5.99.0":
                pretend_a_new_release()
                for plant in plants:
                    plant()
            return super().trainer(layout, folder)

    return Planted(**fields)


def rename(path):
    def plant():
        module, _, attributes = path.partition(":")
        owner = importlib.import_module(module)
        *classes, name = attributes.split(".")
        owner = getattr(owner, classes[0]) if classes else owner
        setattr(owner, f"{name}_renamed", getattr(owner, name))
        delattr(owner, name)

    return plant


def add_a_parameter():
    save = Trainer._save_checkpoint
    Trainer._save_checkpoint = lambda self, model, trial, metrics=None: save(self, model, trial)


def scale_loss(factor):
    def plant():
        compute_loss = Trainer.compute_loss

        def scaled(self, *args, **kwargs):
            return compute_loss(self, *args, **kwargs) * factor(self)

        scaled.__module__ = compute_loss.__module__
        Trainer.compute_loss = scaled

    return plant


def test_every_part_is_there():
    for name in filter(importlib.util.find_spec, ("peft", "trl")):
        importlib.import_module(name)
    assert checks.problems(Feature) == []


@pytest.mark.parametrize(
    ("plant", "args", "layout", "phrases"),
    [
        (rename("transformers:Trainer._run_epoch"), {}, {}, ["AutoParallelTrainer is not", "_run_epoch is gone"]),
        (rename("transformers:Trainer._save_checkpoint"), SAVING, {}, ["saving checkpoints", "_save_checkpoint"]),
        (add_a_parameter, SAVING, {}, ["saving checkpoints", "takes (model, trial, metrics), and took (model, trial)"]),
        (rename("transformers.utils.output_capturing:_active_collector"), {}, PP2, ["pipeline_parallel_degree is"]),
        (rename("transformers.core_model_loading:revert_weight_conversion"), {}, TP2, ["save_model on a split model"]),
        (scale_loss(lambda trainer: trainer.accelerator.num_processes), {}, {}, ["its update was 2 times that"]),
        (scale_loss(lambda trainer: 1 / trainer.args.world_size), {}, STAGE3, ["its update was 0.5 times that"]),
    ],
    ids=["loop", "saving", "signature", "pipeline", "export", "processes", "world_size"],
)
def test_a_change_is_refused_before_the_first_step(plant, args, layout, phrases):
    assert_refused(planted(plant, args=args), layout, "transformers 5.99.0", "5.17.0 to", *phrases)


def test_features_that_need_none_of_the_changes_still_work():
    script = planted(
        add_a_parameter,
        rename("transformers:Trainer._load_best_model"),
        rename("transformers.loss.loss_utils:ForCausalLMLoss"),
        rename("transformers.trainer_jit_checkpoint:JITCheckpointCallback"),
        rename("transformers.core_model_loading:MergeModulelist"),
    )
    assert_matches_reference(script, {}, TP2)


def test_a_feature_that_is_asked_for_later_is_refused_then(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    monkeypatch.delattr("transformers.core_model_loading.dot_natural_key")
    with pytest.raises(trainer_ext.Refusal, match=r"load_lazily is not available: \S+dot_natural_key is gone"):
        trainer_ext.load_lazily(tmp_path)


def test_an_override_that_upstream_no_longer_calls_is_noticed(monkeypatch):
    attributes_in = checks._attributes_in
    monkeypatch.setattr(checks, "_attributes_in", lambda module: attributes_in(module) - {"_load_best_model"})
    (problem,) = checks.problems(Feature)
    assert "load_best_model_at_end is not available" in problem and "no longer called" in problem


def test_a_kernel_that_we_replace_may_not_gain_an_optional_parameter(monkeypatch):
    """TRL passes it by position, and ours would raise."""
    kernel = importlib.import_module("trl.kernels").ChunkedLogProbFunction
    assert checks.is_available(Feature.SPLIT_HEADS)
    signature = inspect.signature(kernel.forward)
    added = inspect.Parameter("added", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    longer = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(kernel.forward, "__signature__", longer, raising=False)
    assert not checks.is_available(Feature.SPLIT_HEADS)


def test_the_step_runs_once_and_leaves_no_trace(tmp_path):
    def observe():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
            dict(vars(accelerate.PartialState())),
            dict(vars(accelerate.state.AcceleratorState())),
            dict(os.environ),
            dist.group.WORLD,
            dist.get_pg_count(),
            logging.getLogger("transformers").level,
            logging.root.manager.disable,
        )

    def attempt():
        args = Script().trainer({}, tmp_path).args
        pretend_a_new_release()
        calls = []
        compare = step_check._compare
        step_check._compare = lambda *given: calls.append(compare(*given))
        torch.rand(3), np.random.rand(3), random.random()
        before = observe()
        for _ in range(2):
            step_check.check_step(trainer_ext.AutoParallelTrainer, args)
        return observe() == before, len(calls)

    assert run_ranks(2, attempt) == [(True, 1)] * 2


@pytest.mark.parametrize("name", ["activation_checkpointing", "gradient_checkpointing"])
def test_both_names_of_activation_checkpointing_work(name, tmp_path):
    def attempt():
        settings = {name: True, f"{name}_kwargs": {"use_reentrant": False, "every_n_layers": 2}, "max_steps": 1}
        trainer = Script(args=settings).trainer({}, tmp_path)
        trainer.train()
        turned_off = dataclasses.replace(trainer.args, activation_checkpointing=False)
        return [layer.gradient_checkpointing for layer in trainer.model.model.layers], turned_off.gradient_checkpointing

    assert run_ranks(1, attempt) == [([True, False, True, False], False)]


def test_the_tested_versions_are_those_that_are_pinned():
    pins = "".join(path.read_text() for path in [ROOT / "constraints.txt", *(ROOT / "requirements").glob("*.txt")])
    for library, releases in versions.TESTED.items():
        assert set(re.findall(rf"^{library}==(\S+)", pins, re.MULTILINE)) == set(releases)
        assert f"{library}>={releases[0].removesuffix('.0')}\n" in (ROOT / "setup.cfg").read_text()
