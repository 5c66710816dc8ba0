"""Code that runs on some ranks only works, or is refused with its line. It never hangs."""

import functools
import time
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from parity import (
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_refused,
    compare_all,
    on_ranks,
    text_rows,
    tiny_model,
)

from trainer_ext import Refusal

pytestmark = pytest.mark.parity

SMALL = Script(functools.partial(tiny_model, num_hidden_layers=2), args={"train_sampling_strategy": "sequential"})
IMPATIENT = {"absent_rank_timeout": 0.5}


class ReadsOnOneRank:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.args.process_index == self.accelerator.state.num_processes - 1:
            self.largest = float(outputs.logits.max())
        return loss

    def log(self, logs, *args, **kwargs):
        super().log(logs, *args, **kwargs)
        assert getattr(self, "largest", 1) > 0


def calling(counts):
    """The first token of a micro-batch says how often the loss calls the model."""

    class Calls:
        def compute_loss(self, model, inputs, **_):
            loss = torch.zeros((), device=self.args.device, requires_grad=True)
            for shift in range(int(inputs["input_ids"][0, 0]) - 3):
                loss = loss + model(input_ids=inputs["input_ids"] // (1 + shift)).logits.square().mean()
            return loss

    rows = text_rows(2 * len(counts))
    for row, count in zip(rows[::2], counts, strict=True):
        row["input_ids"][0] = 3 + count
    return SMALL.but(rows=rows, mixin=Calls)


class CallsAgainOnOneRank:
    def compute_loss(self, model, inputs, **kwargs):
        if self.args.process_index == 0:
            model(**inputs)
        return super().compute_loss(model, inputs, **kwargs)


SCRIPTS = {"logits": SMALL.but(mixin=ReadsOnOneRank), "uneven": calling([0, 1, 2, 1, 1, 1, 0, 3])}


def test_the_other_ranks_serve_a_read_of_the_logits(tmp_path):
    compare_all({"logits": SCRIPTS["logits"]}, [TP2, CP2], tmp_path, ranks=2)


def test_replicas_may_call_the_model_unequally_often(tmp_path):
    compare_all({"uneven": SCRIPTS["uneven"]}, [{}, STAGE1], tmp_path, ranks=2)


@pytest.mark.wide
def test_reads_and_uneven_calls_on_two_axes(tmp_path):
    compare_all(SCRIPTS, [STAGE1 | SP2, TP2 | CP2], tmp_path / "both", ranks=4)
    compare_all({"logits": SCRIPTS["logits"]}, [TP2 | PP2, STAGE3 | CP2], tmp_path, ranks=4)
    assert_refused(calling([1, 2, 1, 1]), STAGE3 | PP2, "equally often", ranks=4)


@pytest.mark.parametrize(
    ("script", "layout", "phrase"),
    [
        (calling([1, 2, 1, 1]), STAGE3, "rank 1 calls the model at"),
        (calling([1, 0, 1, 1]), STAGE3, "equally often"),
        (calling([1, 2, 1, 1]), STAGE2, "equally often"),
        (SMALL.but(mixin=CallsAgainOnOneRank), TP2, "if rank == 0"),
    ],
    ids=["twice", "never", "stage2", "one-rank"],
)
@pytest.mark.wide(but=["twice"])
def test_calls_that_no_other_rank_can_serve_are_refused_on_all(script, layout, phrase):
    assert_refused(script, layout, phrase)


@pytest.mark.wide
def test_a_logger_may_hook_the_weights_on_one_rank(tmp_path):
    def watch(trainer):
        norms = []
        for weight in trainer.model.parameters() if trainer.args.process_index == 0 else ():
            weight.register_hook(lambda gradient: norms.append(float(gradient.norm())))
        trainer.train()
        return sorted(accelerate.utils.broadcast_object_list([norms])[0])

    compare_all({"watched": SMALL.but(run=watch)}, [TP2, SP2, CP2], tmp_path, ranks=2)


def forward(trainer):
    return trainer.model(input_ids=torch.tensor([[3, 4, 5]], device=trainer.args.device)).logits


def gather_weights(trainer):
    return trainer.accelerator.get_state_dict(trainer.model)


def generate(trainer):
    return trainer.model.generate(torch.tensor([[3, 4, 5]], device=trainer.args.device), max_new_tokens=1)


@pytest.mark.parametrize(("layout", "ranks"), [(STAGE3, 2), (TP2, 4)], ids=["stage3", "two-replicas"])
@pytest.mark.wide(but=["stage3"])
def test_a_call_on_one_rank_between_runs_names_its_line(layout, ranks):
    def attempts(trainer):
        for rank, call in [(0, forward), (1, forward), (1, gather_weights), (1, generate)]:
            if trainer.args.process_index == rank:
                with pytest.raises(Refusal, match=r"test_some_ranks_only.py:\d+ \(`return trainer"):
                    call(trainer)
            trainer.accelerator.wait_for_everyone()
        if trainer.args.process_index == 0:  # its chores may take longer than the timeout
            time.sleep(1.5)
        is_needed = layout is STAGE3 or trainer.args.dataset_rank == 0
        return forward(trainer).shape if is_needed else None

    assert on_ranks(SMALL, layout | IMPATIENT, attempts, ranks)[:2] == [(1, 3, 67)] * 2


@pytest.mark.wide
def test_ranks_that_share_a_call_must_give_it_the_same_inputs():
    def attempts(trainer):
        ids = torch.tensor([[3, 4, 5 + trainer.args.process_index]], device=trainer.args.device)
        for call in (trainer.model, functools.partial(trainer.model.generate, max_new_tokens=1)):
            with pytest.raises(Refusal, match="different inputs"):
                call(input_ids=ids)
        with trainer.accelerator.split_between_processes([[3, 4], [5, 6]]) as rows:
            return trainer.model(input_ids=ids.new_tensor(rows)).logits.shape

    assert on_ranks(SMALL, TP2, attempts) == [(2, 2, 67)] * 2


class LogsANorm(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, *_, model, **__):
        if args.process_index == 1:
            print(model.lm_head.weight.grad.norm())


class GathersAfterAnExtraCall:
    def compute_loss(self, model, inputs, **kwargs):
        for _ in range(1 + self.args.process_index):
            loss = super().compute_loss(model, inputs, **kwargs)
        self.accelerator.gather(loss)
        return loss


@pytest.mark.wide
@pytest.mark.parametrize(
    ("script", "line"),
    [(SMALL.but(extras={"callbacks": [LogsANorm]}), "grad.norm"), (SMALL.but(mixin=GathersAfterAnExtraCall), "super")],
    ids=["callback", "loss"],
)
def test_a_rank_that_nobody_will_join_ends_the_run(script, line):
    with pytest.raises(AssertionError, match=rf"Refusal: .*test_some_ranks_only.py:\d+ \(`.*{line}"):
        on_ranks(script, STAGE3 | IMPATIENT, lambda trainer: trainer.train())


@pytest.mark.parametrize("layout", [{}, TP2], ids=["data", "tensor"])
@pytest.mark.wide(but=["tensor"])
def test_copies_that_differ_are_never_saved(layout):
    class Nudges(transformers.TrainerCallback):
        def on_step_end(self, args, state, *_, model, **__):
            if args.process_index == 1 and state.global_step == 2:
                model.model.norm.weight.data[3] *= 1 + 1e-6 if args.use_cpu else 2

    def train(trainer):
        with pytest.raises(Refusal, match=r"Ranks 0 and 1 must hold equal copies of model\.norm\.weight"):
            trainer.train()
        return sorted(path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*"))

    script = SMALL.but(extras={"callbacks": [Nudges]}, args={"save_strategy": "steps", "save_steps": 1})
    assert on_ranks(script, layout, train) == [["checkpoint-1"]] * 2
