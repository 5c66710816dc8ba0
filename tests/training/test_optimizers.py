"""Optimizers that need whole matrices or blocks of them give one process's result on cut weights."""

import functools
import zlib

import pytest
import torch
import transformers
from parity import (
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    Script,
    assert_matches_reference,
    assert_refused,
    family,
    saved_weights,
)
from ranks import run_ranks

from trainer_ext.training.optimizers import bucketed_step

pytestmark = pytest.mark.parity
matrix = pytest.mark.memory_matrix
# Its matrices are large enough for 8-bit state, and its key-value head has copies under tensor parallelism.
WIDE = family(
    "llama", hidden_size=64, intermediate_size=68, num_hidden_layers=2, num_key_value_heads=1, tie_word_embeddings=True
)


def muon(model):
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    return {"optimizers": (torch.optim.Muon(matrices, lr=0.02), None)}


class KnownGradients(transformers.TrainerCallback):
    """Rounding to 8 or 16 bits would blow up the layouts' rounding. With the same gradients, every bit must agree."""

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        def noise(name, shape):
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) + state.global_step)
            return torch.randn(shape, generator=generator).to(args.device)

        for name, weight in model.named_parameters():
            weight.grad = noise(name, weight.shape)


def assert_same_bits(script, layouts, folder, ranks=2):
    """Each layout takes the run on from the last one's checkpoint, and the first from the upstream Trainer's."""
    steps = {"max_steps": len(layouts) + 1, "save_strategy": "steps", "save_steps": 1}
    script = script.but(args=script.args | steps, micro_batches=ranks)

    def run(checkpoint, trainer):
        bucketed_step.BUCKET_BYTES = 20_000
        trainer.add_callback(KnownGradients())
        trainer.train(resume_from_checkpoint=checkpoint and str(folder / checkpoint))

    def relay():
        for index, layout in enumerate(layouts, 1):
            resumed = script.but(run=functools.partial(run, f"{index - 1}/checkpoint-{index}"))
            resumed.outcome(layout, folder / str(index))

    run_ranks(1, script.but(run=functools.partial(run, None)).outcome, None, folder / "0", limit_s=500)
    run_ranks(ranks, relay, limit_s=500)
    start, want = saved_weights(folder / "0/start"), saved_weights(folder / "0/end")
    assert any(not torch.equal(start[name], want[name]) for name in want)
    for index, layout in enumerate(layouts, 1):
        got = saved_weights(folder / f"{index}/end")
        assert [name for name in want if not torch.equal(got[name], want[name])] == [], layout


def test_adafactor():
    assert_matches_reference(WIDE.but(args={"optim": "adafactor", "learning_rate": 0.01}), STAGE1, SP2, PP2)


@pytest.mark.parametrize("changes", [{"args": {"optim": "paged_adamw_8bit"}}, {"extras": muon}], ids=["8 bits", "muon"])
def test_the_same_gradients_give_the_same_bits_across_checkpoints(changes, tmp_path):
    assert_same_bits(WIDE.but(**changes), [STAGE3 | {"offload": "optimizer"}, TP2], tmp_path)


@matrix
@pytest.mark.parametrize(
    "optim",
    ["adamw_bnb_8bit", "paged_adamw_32bit", "lion_8bit", "adamw_torch_8bit", "adamw_torch_4bit", "adafactor", "muon"],
)
def test_every_optimizer_on_four_ranks(optim, tmp_path):
    script = WIDE.but(extras=muon) if optim == "muon" else WIDE.but(args={"optim": optim})
    offloaded = {"offload": "optimizer,parameters"}
    layouts = [STAGE3 | TP2 | offloaded, {}, TP2 | PP2, TP2 | offloaded, offloaded, {"tensor_parallel_degree": 4}]
    assert_same_bits(script, [*layouts, CP2 | STAGE1], tmp_path, ranks=4)


def test_an_unknown_optimizer_is_refused_until_it_says_how_it_works():
    class Normalized(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1})

        @torch.no_grad()
        def step(self, closure=None):
            for weight in (weight for group in self.param_groups for weight in group["params"]):
                if weight.grad is not None:
                    weight.sub_(weight.grad / weight.grad.norm(), alpha=0.1)

    class Declared(Normalized):
        is_per_parameter = True

    unknown, declared = (Script(extras={"optimizer_cls_and_kwargs": (cls, {})}) for cls in (Normalized, Declared))
    assert_refused(unknown, STAGE1, "Normalized may need whole matrices", "is_per_parameter")
    assert_matches_reference(declared, TP2)
