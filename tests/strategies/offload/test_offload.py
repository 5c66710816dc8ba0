"""Offloading keeps the result, and what is offloaded has left the device. On a CPU the copies are made too."""

import functools
import gc

import pytest
import torch
import transformers
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_alike,
    assert_matches_reference,
    assert_refused,
    assert_same_updates,
    family,
    text_rows,
    tiny_model,
)
from ranks import run_ranks
from torch.multiprocessing.reductions import StorageWeakRef

from strategies.modules.stack import ModelStructure
from strategies.offload.activations import ActivationOffload
from trainer_ext import AutoParallelArguments, Refusal
from trainer_ext.training.optimizers import bucketed_step

ALL, MOST = {"offload": "optimizer,parameters,activations"}, {"offload": "optimizer,activations"}
ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}
CLIPPED = ADAMW | {"max_grad_norm": 0.5}
matrix = pytest.mark.memory_matrix


def in_many_turns(trainer):
    bucketed_step.BUCKET_BYTES = 5000
    trainer.train()
    return trainer.evaluate(text_rows(4))["eval_loss"]


TIED = family("llama", tie_word_embeddings=True).but(args=CLIPPED, run=in_many_turns)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_device_holds_one_layers_activations_and_gradients_keep_their_bits(recomputes):
    model, ids = tiny_model(), torch.arange(3, 27).view(2, 12)
    if recomputes:
        model.activation_checkpointing_enable()
    inputs = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: inputs.append(StorageWeakRef(args[0].untyped_storage())))

    def run():
        inputs.clear()
        loss = model(ids, labels=ids, use_cache=False).loss
        gc.collect(0)
        return [not each.expired() for each in inputs], torch.autograd.grad(loss, list(model.parameters()))

    held, want = run()
    with ActivationOffload(ModelStructure.of(model), torch.device("cpu")).active():
        held_with_offload, got = run()
    assert held == [True] * 4 and held_with_offload == [False, False, False, True]
    assert all(map(torch.equal, got, want))


def test_a_saved_tensor_that_is_written_to_still_raises():
    def spoil(_, __, output):
        return output.sigmoid().mul_(2)

    model, ids = tiny_model(), torch.arange(3, 9)[None]
    model.model.layers[0].mlp.register_forward_hook(spoil)
    offload = ActivationOffload(ModelStructure.of(model), torch.device("cpu"))
    with offload.active(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(ids, labels=ids).loss.backward()


@pytest.mark.parity
def test_one_process_and_split_layouts():
    assert_matches_reference(TIED, MOST, ALL, ranks=1)
    assert_matches_reference(TIED, STAGE3 | ALL, SP2 | ALL, ZBV | MOST)


@matrix
@pytest.mark.parity
@pytest.mark.parametrize(
    "script",
    [
        TIED,
        family("gpt2").but(args={"activation_checkpointing": True}),
        family("mixtral"),
        family("llama", num_key_value_heads=1, lora={"target_modules": "all-linear"}),
        Script(args={"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
    ids=["tied", "gpt2 checkpointed", "mixtral", "lora", "reentrant"],
)
def test_every_layout(script):
    splits = [] if "mixtral" in script.model.__repr__() else [TP2, SP2]
    kinds = [{"offload": kind} for kind in ("optimizer", "parameters", "activations")]
    assert_matches_reference(script, *kinds, ALL, ranks=1)
    layouts = [{}, STAGE3, CP2, CP2 | STAGE3, PP2, PP2 | {"pipeline_schedule_mode": "FThenB"}, ZBV, *splits]
    assert_matches_reference(script, STAGE1 | MOST, STAGE2 | MOST, *(each | ALL for each in layouts))
    layouts = [STAGE3 | PP2, STAGE3 | {"sharding_parallel_degree": 2}, PP2, *(each | STAGE3 for each in splits)]
    assert_matches_reference(script, *(each | ALL for each in layouts), ranks=4)


@matrix
@pytest.mark.parity
def test_with_recomputation_compilation_and_bf16():
    assert_matches_reference(Script(), *(each | ALL | {"recompute": "selective"} for each in (STAGE3, SP2, ZBV)))
    compiled = Script(
        args={"torch_compile": True, "torch_compile_backend": "aot_eager"}, rows=text_rows(lengths=(8, 9))
    )
    assert_matches_reference(compiled, STAGE3 | ALL, SP2 | ALL)
    assert_matches_reference(Script(args={"bf16": True}), STAGE3 | ALL, PP2 | ALL, tolerance=1e-2)


@pytest.mark.parity
def test_loss_scaling_skips_and_updates_as_without_offload(tmp_path):
    def run(layout):
        trainer = Script(args=CLIPPED | {"fp16": True, "max_steps": 3}, micro_batches=2).trainer(layout, tmp_path)
        trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": 2.0**18})
        trainer.train()
        return trainer.accelerator.scaler.get_scale(), trainer.accelerator.get_state_dict(trainer.model)

    for (want_scale, want), (scale, got) in run_ranks(2, lambda: [run(STAGE3), run(STAGE3 | ALL)]):
        assert 2.0**15 < scale == want_scale < 2.0**18
        assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parity
def test_the_state_stays_on_the_host_and_checkpoints_go_both_ways(tmp_path):
    script = Script(args=CLIPPED | {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}, micro_batches=2)

    def resume(checkpoint, trainer):
        trainer.train(resume_from_checkpoint=str(tmp_path / checkpoint))
        moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
        return [bucketed_step.is_offloaded(each) and each.is_cpu for each in moments]

    def relay():
        first = script.but(run=functools.partial(resume, "twin/checkpoint-1"))
        second = script.but(run=functools.partial(resume, "first/checkpoint-2"))
        return first.outcome({"sharding": "stage3 offload"}, tmp_path / "first"), second.outcome(TP2, tmp_path / "end")

    (want,) = run_ranks(1, script.outcome, None, tmp_path / "twin")
    for first, second in run_ranks(2, relay):
        assert set(first["returned"]) == {True} and set(second["returned"]) == {False}
        assert_alike(second["logs"][:3], want["logs"][:3])
    for name in ("first", "end"):
        assert_same_updates(tmp_path / name, tmp_path / "twin", 1e-3)


def test_what_offload_cannot_do_is_refused(tmp_path):
    class CountsSteps(torch.optim.SGD):
        def step(self, closure=None):
            self.defaults["count"] = self.defaults.get("count", 0) + 1
            return super().step(closure)

    own = Script(extras={"optimizer_cls_and_kwargs": (CountsSteps, {"lr": 0.1})})
    assert_refused(own, {"offload": "optimizer"}, "CountsSteps may need all at once", "is_per_parameter", ranks=1)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    resnet = Script(lambda: transformers.ResNetForImageClassification(config))
    assert_refused(resnet, {"offload": "activations"}, "has no stack of layers", ranks=1)
    for settings, message in [
        ({"offload": "weights"}, "It can name optimizer, parameters, activations"),
        ({"offload": "parameters", "sharding": "stage2"}, 'Use "stage3"'),
        ({"sharding": "offload"}, "names no stage"),
    ]:
        with pytest.raises(Refusal, match=message):
            AutoParallelArguments(tmp_path, **settings)
