"""A resumed run is the unbroken one: bit for bit on the same layout, and up to rounding on any other."""

import functools
import json
import logging
import os
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    Streamed,
    assert_alike,
    assert_same_updates,
    collate,
    saved_weights,
    text_rows,
    tiny_model,
)
from ranks import ROOT, run_ranks

from strategies.mesh.collectives import Group
from trainer_ext.checkpoints.resuming import choose_checkpoint
from trainer_ext.weights.values import read_json, write_json

pytestmark = pytest.mark.parity

SAVING = ADAMW | {"save_strategy": "steps", "save_steps": 1, "max_steps": 5}
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
small = functools.partial(tiny_model, num_hidden_layers=2)


def resumed(script, checkpoint):
    """It starts from other weights and another random state, so that only the checkpoint can make it right."""

    def run(trainer):
        random.seed(99), np.random.seed(99), torch.rand(5)
        trainer.train(resume_from_checkpoint=str(checkpoint))

    model = functools.partial(script.model, seed=1)
    return script.but(model=model, run=run, args=script.args | {"save_strategy": "no"})


def losses(outcome):
    return [(log["step"], log["loss"], log["learning_rate"]) for log in outcome["logs"] if "loss" in log]


def assert_resumes_exactly(script, layout, folder, steps):
    want = losses(script.outcome(layout, folder))
    for step in steps:
        got = resumed(script, f"{folder}/checkpoint-{step}").outcome(layout, f"{folder}/from{step}")
        assert losses(got) == want, f"from step {step} on {layout}"
        if os.environ.get("RANK", "0") != "0":
            continue  # with an unsplit model, the other ranks don't wait for rank 0 to save
        weights = saved_weights(f"{folder}/from{step}/end")
        assert all(torch.equal(weights[name], tensor) for name, tensor in saved_weights(f"{folder}/end").items())


def noisy_collate(rows):
    batch = collate(rows)
    shift = random.randrange(5) + np.random.randint(5) + torch.randint(5, ()).item()
    batch["input_ids"][:, 0] = 3 + shift
    return batch


NOISY = Script(
    functools.partial(small, "gpt2", dropout=0.2),
    text_rows(18),  # three steps an epoch, the last of them short
    SAVING | {"logging_steps": 2},
    extras={"data_collator": noisy_collate},
)


@pytest.mark.parametrize("layout", [STAGE3, SP2, PP2, None], ids=["stage3", "sp", "pp", "one process"])
@pytest.mark.wide(but=["stage3", "one process"])
def test_the_same_layout_goes_on_bit_for_bit(tmp_path, layout):
    run_ranks(2 if layout else 1, assert_resumes_exactly, NOISY, layout or {}, tmp_path, (1, 3, 4))


WORKERS = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
EACH_EPOCH = {"eval_strategy": "epoch"}  # it comes after the epoch's last save, and draws random numbers


class OwnGenerator:
    def _get_train_sampler(self, *args):
        return torch.utils.data.WeightedRandomSampler([1] * 18, 18, generator=torch.Generator().manual_seed(5))


@pytest.mark.parametrize(
    ("script", "steps"),
    [
        (NOISY.but(args=NOISY.args | WORKERS), (4,)),
        (NOISY.but(args=NOISY.args | {"train_sampling_strategy": "group_by_length"}), (3, 4)),
        (NOISY.but(args=NOISY.args | WORKERS | {"dataloader_persistent_workers": True}, extras=None), (3, 4)),
        (NOISY.but(args=NOISY.args | EACH_EPOCH, extras=NOISY.extras | {"eval_dataset": text_rows(4)}), (3,)),
        (NOISY.but(args=NOISY.args | {"save_strategy": "epoch"}), (3,)),
        (NOISY.but(mixin=OwnGenerator), (3, 4)),
        (NOISY.but(rows=Streamed(NOISY.rows)), (2, 3, 4)),
        (NOISY.but(args=NOISY.args | {"async_save": True}), (1,)),
    ],
    ids=["workers", "global sampler", "persistent", "evaluation", "epoch", "own sampler", "stream", "async"],
)
@pytest.mark.wide(but=["workers", "async"])
def test_every_kind_of_loader_goes_on_bit_for_bit(tmp_path, script, steps):
    run_ranks(2, assert_resumes_exactly, script, {}, tmp_path, steps)


@pytest.mark.parametrize(
    "model",
    [
        functools.partial(small, "gpt2"),  # tied, with a fused qkv
        functools.partial(
            small, hidden_size=24, num_attention_heads=3, num_key_value_heads=1
        ),  # uneven, with a copied kv head
        lambda seed=0: with_other_adapters(small(lora={"target_modules": "all-linear"}), seed),
    ],
    ids=["gpt2", "uneven heads", "lora"],
)
@pytest.mark.wide(but=["gpt2"])
def test_any_layout_goes_on_from_any_other_and_from_the_upstream_trainer(tmp_path, model):
    script = Script(model, text_rows(18), SAVING)
    (want,) = run_ranks(1, script.outcome, None, tmp_path / "twin")

    def relay():
        """The upstream Trainer takes the first step, and each layout one more."""
        previous = tmp_path / "twin"
        for step, layout in enumerate([PP2, TP2, STAGE3], 1):
            saving = resumed(script, previous / f"checkpoint-{step}").but(args=script.args)
            assert_alike(losses(saving.outcome(layout, previous := tmp_path / str(step))), losses(want))

    run_ranks(2, relay)
    (got,) = run_ranks(1, resumed(script, tmp_path / "3/checkpoint-4").outcome, {}, tmp_path / "4")
    assert_alike(losses(got), losses(want))
    for step in range(1, 5):
        assert_same_updates(tmp_path / str(step), tmp_path / "twin", 1e-3)


def with_other_adapters(model, seed):
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(seed)
    return model


class NotesRows:
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.seen = [*getattr(self, "seen", []), (self.state.global_step, inputs["input_ids"][:, 0].tolist())]
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.mark.parametrize("is_stream", [False, True])
def test_another_global_batch_goes_on_from_the_same_sample(tmp_path, is_stream):
    rows = [{"input_ids": [3 + number, 4, 5], "labels": [3 + number, 4, 5]} for number in range(23)]
    length = {"max_steps": 6} if is_stream else {"max_steps": -1, "num_train_epochs": 2}
    script = Script(small, Streamed(rows) if is_stream else rows, SAVING | length, NotesRows)

    def train(script, checkpoint=None):
        said = []
        handler = logging.Handler()
        handler.emit = lambda record: said.append(record.getMessage())
        trainer = script.trainer({}, tmp_path)
        logging.getLogger("transformers.trainer_ext").addHandler(handler)
        trainer.train(resume_from_checkpoint=checkpoint)
        return [row for _, batch in trainer.seen for row in batch], trainer.state, said

    def both():
        other = script.but(args=script.args | {"per_device_train_batch_size": 3, "save_strategy": "no"})
        return train(script), train(other.but(micro_batches=2), str(tmp_path / "checkpoint-1"))

    (((order, _, _), (rest, state, said)),) = run_ranks(1, both)
    assert len(order) == 46
    assert rest == (order[8:35] if is_stream else order[8:])  # 15 rows in three steps, then 6 rows a step
    assert state.global_step == state.max_steps == (6 if is_stream else 8)
    assert any("8 rows a step, and this run takes 6" in line and "after 8 rows" in line for line in said)


def test_callbacks_and_the_loss_scale_go_on_and_a_finished_run_takes_no_more_steps(tmp_path):
    args = SAVING | {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    script = Script(small, args=args | {"restore_callback_states_from_checkpoint": True, "fp16": True})

    def train(scale):
        stopping = transformers.EarlyStoppingCallback(9, early_stopping_threshold=100)
        trainer = script.but(extras={"eval_dataset": text_rows(4), "callbacks": [stopping]}).trainer(PP2, tmp_path)
        trainer.accelerator.scaler.update(scale)
        trainer.train(resume_from_checkpoint="auto")
        patience = trainer.pop_callback(type(stopping)).early_stopping_patience_counter
        return trainer.state.global_step, patience, trainer.accelerator.scaler.get_scale()

    assert run_ranks(2, lambda: [train(8.0), train(2.0)]) == [[(2, 1, 8.0)] * 2] * 2


def test_ignore_data_skip_starts_the_epoch_over(tmp_path):
    def first_rows(resume, **args):
        trainer = Script(small, args=SAVING | {"max_steps": 2} | args, mixin=NotesRows).trainer({}, tmp_path)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.seen[0]

    def both():
        return first_rows(None), first_rows(str(tmp_path / "checkpoint-1"), ignore_data_skip=True)

    (((_, rows), again),) = run_ranks(1, both)
    assert again == (1, rows)


class NestedMomentum(torch.optim.Optimizer):
    is_elementwise = True

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            state = self.state[weight] = self.state[weight] or {"count": 0, "inner": {"sum": torch.zeros_like(weight)}}
            state["count"] += 1
            weight.sub_(state["inner"]["sum"].add_(weight.grad), alpha=self.param_groups[0]["lr"] / state["count"])


def test_a_users_optimizer_and_scheduler_go_on_elsewhere(tmp_path):
    def own(model):
        optimizer = NestedMomentum(reversed(list(model.parameters())), {"lr": 0.1})
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2]))}

    script = Script(small, args=SAVING | {"max_steps": 3}, extras=own)
    (want,) = run_ranks(1, script.outcome, None, tmp_path / "twin")

    def relay():
        resumed(script, tmp_path / "twin/checkpoint-1").but(args=script.args).outcome(PP2, tmp_path / "pp")
        return resumed(script, tmp_path / "pp/checkpoint-2").outcome(STAGE2, tmp_path / "end")

    assert_alike(losses(run_ranks(2, relay)[0]), losses(want))
    assert_same_updates(tmp_path / "end", tmp_path / "twin", 1e-3)


def test_values_survive_as_strict_json(tmp_path):
    values = {"a": (1, [2.5, None]), "b": Counter({3: 2}), "$c": {float("inf")}, 4: torch.bfloat16}
    write_json(tmp_path / "values", [values, torch.tensor([[1.5]], dtype=torch.bfloat16), np.arange(3, dtype="u4")])
    json.loads((tmp_path / "values").read_text(), parse_constant=pytest.fail)
    plain, tensor, array = read_json(tmp_path / "values")
    assert plain == values and type(plain["b"]) is Counter
    assert (tensor.dtype, tensor.tolist(), array.dtype, array.tolist()) == (torch.bfloat16, [[1.5]], "u4", [0, 1, 2])
    with pytest.raises(ValueError, match="holds a function, and a checkpoint stores data alone"):
        write_json(tmp_path / "values", {"schedule": lambda step: 1})


def fixture_script(**args):
    sizes = {"hidden_size": 4, "head_dim": 2, "intermediate_size": 3, "num_hidden_layers": 1}
    model = functools.partial(tiny_model, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return Script(model, text_rows(24), SAVING | {"max_steps": 3} | args)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_still_resumes_and_without_unpickling(tmp_path, version):
    """The fixtures are `fixture_script` after one step with tensor_parallel_degree=2. Never make them anew."""
    (want,) = run_ranks(1, fixture_script().outcome, None, tmp_path / "twin")

    def resume():
        import pickle

        torch.load = pickle.load = pickle.loads = pytest.fail
        return resumed(fixture_script(), FIXTURE.with_name(f"checkpoint-v{version}")).outcome({}, tmp_path / "resumed")

    assert_alike(losses(run_ranks(1, resume)[0]), losses(want))
    assert_same_updates(tmp_path / "resumed", tmp_path / "twin", 1e-3)


def test_what_cannot_be_resumed_is_named_and_nothing_is_loaded(tmp_path):
    def edit(**fields):
        return lambda folder: write_json(folder / "checkpoint.json", read_json(folder / "checkpoint.json") | fields)

    def cut(name):
        return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - 9)

    damages = {
        "version 3 of the format .* Upgrade trainer-ext": edit(version=3),
        "shards/optimizer-00001.safetensors has .* bytes of": cut("shards/optimizer-00001.safetensors"),
        "shards/model.json is cut short": cut("shards/model.json"),
        "shards/random-00001.json is missing": lambda folder: (folder / "shards/random-00001.json").unlink(),
        "checkpoint.json is missing": lambda folder: (folder / "checkpoint.json").unlink(),
    }
    for number, damage in enumerate(damages.values()):
        damage(shutil.copytree(FIXTURE, tmp_path / str(number)))

    def attempts():
        trainer = fixture_script().trainer(STAGE2, tmp_path / "out")
        before = [parameter.to_local().clone() for parameter in trainer.model.parameters()]
        for number, message in enumerate(damages):
            with pytest.raises(ValueError, match=message):
                trainer.train(resume_from_checkpoint=str(tmp_path / str(number)))
        with pytest.raises(ValueError, match="No valid checkpoint found"):
            trainer.train(resume_from_checkpoint=True)
        assert all(map(torch.equal, before, (parameter.to_local() for parameter in trainer.model.parameters())))
        with pytest.raises(ValueError, match=r"doesn't fit this model: it lacks model\.layers\.1"):
            Script(small).trainer(TP2, tmp_path / "out").train(resume_from_checkpoint=str(FIXTURE))
        with pytest.raises(ValueError, match="holds the state of AdamW, and this run uses SGD"):
            fixture_script(optim="sgd").trainer(TP2, tmp_path / "out").train(resume_from_checkpoint=str(FIXTURE))

    run_ranks(2, attempts)


def test_a_damaged_checkpoint_of_the_upstream_trainer_is_named(tmp_path):
    run_ranks(1, fixture_script().outcome, None, tmp_path)
    os.truncate(tmp_path / "checkpoint-1/model.safetensors", 2000)
    os.truncate(tmp_path / "checkpoint-2/optimizer.pt", 2000)
    (tmp_path / "checkpoint-3/model.safetensors").unlink()
    causes = r"model.safetensors is missing.*\n.*optimizer.pt is cut short.*\n.*model.safetensors is cut short"
    with pytest.raises(ValueError, match=causes):
        choose_checkpoint("auto", tmp_path, [], Group())


@pytest.mark.parametrize("async_save", [False, True])
def test_a_full_disk_on_one_rank_leaves_the_last_checkpoint(tmp_path, async_save):
    class FillsTheDisk(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            import resource

            if state.global_step == 2:
                self.trainer.wait_for_checkpoint()
                if args.distributed_state.process_index == 1:  # from here on, its writes past this size fail
                    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, resource.RLIM_INFINITY))

    script = Script(small, args=SAVING | {"save_total_limit": 1, "max_steps": 3, "async_save": async_save})

    def train():
        trainer = FillsTheDisk.trainer = script.trainer(STAGE3, tmp_path)
        trainer.add_callback(FillsTheDisk)
        with pytest.raises(OSError, match=r"Rank 1 could not write .*checkpoint-2.*File too large"):
            trainer.train()

    run_ranks(2, train)
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-7")
    (tmp_path / "checkpoint-7/shards/model-00000.safetensors").unlink()

    def resume():
        trainer = script.but(mixin=NotesRows).trainer({}, tmp_path)
        trainer.train(resume_from_checkpoint=True)
        return trainer.seen[0][0]

    assert run_ranks(1, resume) == [1]
