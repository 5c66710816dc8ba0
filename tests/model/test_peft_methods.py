"""Every peft method trains as under the upstream Trainer. On a split layout it may be refused."""

import functools
import tempfile
from unittest import mock

import pytest
import torch
from parity import CP2, PP2, SP2, STAGE3, Script, assert_alike, collate, tiny_model
from peft_methods import METHODS, adapted
from ranks import run_ranks

from trainer_ext import Refusal

IN_CI = ["activated LoRA-one process", "SHADOW-one process", "PREFIX_TUNING-data"]
UNSPLIT = {"one process": (1, [{}]), "data": (2, [{}])}
SPLIT = {"split": (2, [STAGE3, SP2, CP2, PP2])}


def with_tasks(method, rows):
    batch = collate(rows)
    if method in ("POLY", "MULTITASK_PROMPT_TUNING"):
        batch["task_ids"] = torch.zeros(len(rows), dtype=torch.long)
    return batch


def without_noise():
    """Poly and PVeRA draw in each forward, and no layout keeps one process's draws."""

    def rand(*shape, generator=None, **settings):
        return torch.ones(*shape, **settings) / 3

    return mock.patch.multiple(torch, rand=rand, randn_like=torch.ones_like)


def train(method, layout):
    extras = {"data_collator": functools.partial(with_tasks, method)}
    script = Script(
        lambda: adapted(tiny_model(num_hidden_layers=2), method), args={"learning_rate": 0.02}, extras=extras
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            trainer = script.trainer(layout, folder)
            with without_noise():
                trainer.train()
        except Refusal:
            return "refused"
    trained = {name for name, weight in trainer.model.named_parameters() if weight.requires_grad}
    weights = {
        name: each for name, each in trainer.accelerator.get_state_dict(trainer.model).items() if name in trained
    }
    logs = [[each["loss"], each["grad_norm"]] for each in trainer.state.log_history if "loss" in each]
    return {"logs": logs, "weights": weights if trained <= weights.keys() else None}


@pytest.mark.wide(but=IN_CI)
@pytest.mark.parametrize("layouts", [*UNSPLIT, *SPLIT])
@pytest.mark.parametrize("method", METHODS)
def test_a_peft_method(method, layouts):
    (want,) = run_ranks(1, train, method, None)
    num_ranks, chosen = (UNSPLIT | SPLIT)[layouts]
    for results in run_ranks(num_ranks, lambda: [train(method, layout) for layout in chosen]):
        for layout, got in zip(chosen, results, strict=True):
            if got != "refused" or layouts in UNSPLIT:
                assert_alike(got, want, where=str(layout))
