"""Patches are undone in reverse, and never at the cost of what the user has set."""

import random
from types import SimpleNamespace

import torch

from strategies.modules.patches import Patches


def test_any_patches_are_undone_lifted_and_applied_again():
    source = random.Random(0)
    for _ in range(200):
        target = SimpleNamespace(**{name: object() for name in source.sample("abcd", source.randint(0, 4))})
        before, patches = dict(vars(target)), Patches()
        for name in source.choices("abcd", k=source.randint(1, 6)):
            patches.set(target, name, object(), "a test")
        patched = dict(vars(target))
        patches.lift()
        assert vars(target) == before
        with patches.applied():
            with patches.applied():
                assert vars(target) == patched
            assert vars(target) == patched
        assert vars(target) == before

        users = {source.choice("abcd"): object()}
        vars(target).update(users)
        with patches.applied():
            assert vars(target) == patched | users
        patches.undo()
        assert vars(target) == before | users


def test_classes_and_hooks_are_listed_and_undone():
    module = torch.nn.ReLU()
    with Patches() as patches:
        patches.set(module, "__class__", type("Other", (torch.nn.ReLU,), {}), "another class")
        patches.keep(module.register_forward_hook(lambda *call: call[2] + 1), "adds one")
        assert module(torch.zeros(())) == 1 and type(module).__name__ == "Other"
        assert [line.split()[-1] for line in patches.table().splitlines()] == ["why", "class", "one"]
    assert module(torch.zeros(())) == 0 and type(module) is torch.nn.ReLU
