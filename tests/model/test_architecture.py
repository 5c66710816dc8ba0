"""What docs/architecture.md says of the code."""

import ast
import dataclasses
import re

import torch
import torch.distributed as dist
from parity import PP2, SP2, Script, tiny_model
from ranks import ROOT, run_ranks

from strategies.mesh.layout import Layout, axis
from strategies.mesh.topology import Topology
from strategies.parameters.gradient_sync import complete_gradients, gradient_norm
from strategies.parameters.placements import Placements, Span

PAGE = (ROOT / "docs" / "architecture.md").read_text()
LIBRARY = [path for package in ("trainer_ext", "strategies") for path in (ROOT / package).rglob("*.py")]


def test_the_map_has_every_folder():
    for folder in {path.parent.name for path in LIBRARY}:
        assert re.search(rf"\b{folder}/", PAGE), folder


def test_only_the_command_prints():
    for path in LIBRARY:
        calls = (node.func for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        assert path.parent.name == "cli" or all(getattr(func, "id", None) != "print" for func in calls), path


def test_every_patch_on_a_split_model_can_be_undone(tmp_path):
    def differences(model):
        """In attributes, classes and hooks."""
        found = set()
        for module, plain in zip(model.modules(), tiny_model().modules(), strict=True):
            found |= vars(module).keys() - vars(plain).keys()
            found |= {"class"} if type(module) is not type(plain) else set()
            found |= {"hook"} if module._forward_hooks or module._forward_pre_hooks else set()
        return found

    def before_and_after():
        trainer = Script(args={"max_steps": 1}).trainer(SP2 | PP2, tmp_path)
        trainer.train()
        before = differences(trainer.model)
        trainer._get_parallel().split.patches.undo()
        return before, differences(trainer.model)

    for before, after in run_ranks(4, before_and_after):
        assert {"forward", "class", "hook"} <= before
        assert after <= {"_is_accelerate_prepared", "_use_kernels"}  # as accelerate and transformers set them


def test_a_new_axis_needs_no_change_to_groups_placements_or_gradients():
    def attempt():
        expert = ("expert", int, axis(5, sums_gradients=True))
        wider = dataclasses.make_dataclass("Wider", [expert], bases=(Layout,), frozen=True)
        dist.init_process_group("gloo")
        topology = Topology(wider(tensor=2, expert=2), torch.device("cpu"))
        sizes = [group.size for group in (topology.batch, topology.gradient, topology.cpu_model, topology.expert)]
        model = torch.nn.Linear(4, 6)
        weight, bias = placements = Placements(model, topology)
        weight.split("expert", 0, (Span(3 * topology.expert.rank, 3),))
        weight.split("tensor", 1, (Span(2 * topology.tensor.rank, 2),))
        bias.partial_over.add("expert")
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        complete_gradients(placements, {weight, bias})
        return sizes, tuple(model.weight.shape), round(gradient_norm(placements, placements).item() ** 2)

    # The new axis's two ranks each ran backward from the same loss, so their gradients are halved.
    assert run_ranks(4, attempt) == [([1, 2, 4, 2], (3, 2), (24 + 6 * 2**2) / 2**2)] * 4
