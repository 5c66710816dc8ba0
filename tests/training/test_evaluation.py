"""Evaluation, prediction, generation and callbacks."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from instruments import count_as_known
from parity import (
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    Script,
    Streamed,
    assert_matches_reference,
    assert_refused,
    collate,
    family,
    on_ranks,
    text_rows,
)
from ranks import DEVICE

from trainer_ext import AutoParallelTrainer

pytestmark = pytest.mark.parity

ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}


def position_weighted(prediction):
    """Any row out of order, and any padding out of place, changes it."""
    arrays = {"best": prediction.predictions, "labels": prediction.label_ids, "inputs": prediction.inputs}
    metrics = {name: (array.flatten() * np.arange(array.size)).sum() for name, array in arrays.items()}
    return metrics | {"losses": (prediction.losses * np.arange(len(prediction.losses))).sum()}


@pytest.mark.wide
def test_evaluation_before_during_and_after_training():
    def run(trainer):
        trainer.evaluate()
        trainer.train()
        outputs = [trainer.predict(text_rows(count, seed=3)) for count in (1, 7)]
        return [(output.predictions, output.label_ids, output.metrics["test_loss"]) for output in outputs]

    script = family("gpt2").but(
        args={"eval_strategy": "steps", "eval_steps": 1, "include_for_metrics": ["inputs", "loss"]},
        extras={
            "eval_dataset": {"rows": text_rows(9, seed=1), "stream": Streamed(text_rows(5, seed=2))},
            "compute_metrics": position_weighted,
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        },
        run=run,
    )
    assert_matches_reference(script, {}, STAGE1, STAGE3 | PP2, SP2, ZBV, ranks=4)


@pytest.mark.parametrize("name", ["llama", "olmo2"])
@pytest.mark.wide(but=["olmo2"])
def test_a_pretrained_model_switches_between_training_and_evaluation(name, tmp_path):
    """`from_pretrained` turns hub kernels on, and each switch then resets forwards for `model.device`."""
    family(name).model().save_pretrained(tmp_path)

    def run(trainer):
        before = trainer.evaluate(text_rows(3))["eval_loss"]
        trainer.train()
        return before, trainer.evaluate(text_rows(3))["eval_loss"], trainer.model.device.type

    script = Script(lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path), run=run)
    assert_matches_reference(script, PP2, TP2, STAGE3)


def test_a_pipelines_first_stage_evaluates_a_batch_ahead():
    def batches_run_at_each_result(trainer):
        count_as_known(__name__)  # or the list would be sent to the later stage
        layers, calls, seen = trainer.model.model.layers, [], []
        for layer in (layers[0], layers[-1]):
            layer.mlp.register_forward_hook(lambda *_: calls.append(None))

        class Notes(transformers.TrainerCallback):
            def on_prediction_step(self, *args, **kwargs):
                seen.append(len(calls))

        trainer.add_callback(Notes)
        trainer.evaluate(text_rows(8))
        return seen

    assert on_ranks(Script(), PP2, batches_run_at_each_result) == [[2, 3, 4, 4], [1, 2, 3, 4]]


def test_rows_without_labels_and_metrics_by_batch():
    def run(trainer):
        def running_total(prediction, compute_result):
            trainer.total += prediction.predictions[prediction.label_ids == 1].sum().item()
            return {"total": trainer.total} if compute_result else None

        trainer.train()
        trainer.total, trainer.compute_metrics, trainer.args.batch_eval_metrics = 0, running_total, True
        total = trainer.evaluate(trainer.train_dataset[:7])["eval_total"]
        trainer.data_collator = lambda rows: {"input_ids": collate(rows)["input_ids"]}
        return total, trainer.predict(trainer.train_dataset[:5]).predictions

    assert_matches_reference(family("bert", task="SequenceClassification").but(run=run), STAGE3, PP2, TP2)


@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj", "down_proj"]}], ids=["plain", "lora"])
@pytest.mark.wide(but=["plain"])
def test_generating_from_a_callback_and_afterwards(lora):
    def run(trainer):
        prompts, texts = collate(text_rows(2), side="left"), []
        prompts = {name: value.to(DEVICE) for name, value in prompts.items() if name != "labels"}
        generate = trainer.generate if isinstance(trainer, AutoParallelTrainer) else trainer.model.generate

        class Samples(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                texts.append(generate(**prompts, max_new_tokens=3).tolist())

        trainer.add_callback(Samples)
        trainer.train()
        torch.manual_seed(0)
        return texts, generate(**prompts, max_new_tokens=3, num_beams=2, use_cache=True).tolist()

    assert_matches_reference(family("llama", lora=lora).but(run=run), STAGE1, STAGE3, SP2, PP2, ZBV)


def test_all_ranks_sample_the_same_text():
    def sample(trainer):
        torch.manual_seed(torch.distributed.get_rank())
        return trainer.generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=True).tolist()

    first, *others = on_ranks(Script(), PP2 | STAGE3, sample, ranks=4)
    assert others == [first] * 3


def test_calling_the_model_directly():
    def run(trainer):
        trainer.train()
        with torch.no_grad():
            return trainer.model(torch.tensor([[5, 6, 7]], device=DEVICE)).logits

    assert_matches_reference(Script(run=run), STAGE1, STAGE3, SP2)
    assert_refused(Script(run=lambda trainer: trainer.model(torch.tensor([[5]]))), PP2, "trainer.generate")


@pytest.mark.parametrize(
    ("event", "flag", "after"),
    [
        ("on_step_end", "should_training_stop", 2),
        ("on_log", "should_training_stop", 2),
        ("on_substep_end", "should_training_stop", 1),
        ("on_step_end", "should_evaluate", 1),
        ("on_log", "should_evaluate", 1),
        ("on_step_end", "should_save", 1),
    ],
)
def test_all_ranks_follow_one_ranks_decision(event, flag, after):
    def run(trainer):
        def decide(self, args, state, control, **kwargs):
            if state.global_step == after and not hasattr(self, "has_decided"):
                self.has_decided = True
                setattr(control, flag, True)

        class Saves(transformers.TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                saves.append(state.global_step)

        saves = []
        trainer.add_callback(Saves)
        if trainer.accelerator.is_last_process:
            trainer.add_callback(type("Decides", (transformers.TrainerCallback,), {event: decide}))
        trainer.train()
        del trainer.state.log_history[-1]["train_loss"]  # the upstream one counts a step that was broken off
        return trainer.state.global_step, saves

    script = Script(args={"max_steps": 3}, extras={"eval_dataset": text_rows(3)}, run=run)
    assert_matches_reference(script, PP2, *([TP2] if event == "on_substep_end" else [STAGE1]))


def test_early_stopping_and_tensorboard():
    def run(trainer):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        trainer.train()
        trainer.accelerator.wait_for_everyone()
        (folder,) = Path(trainer.args.output_dir).glob("runs/*")
        events = EventAccumulator(str(folder)).Reload()
        assert trainer.state.global_step == 2
        return [event.value for event in events.Scalars("train/loss")]

    args = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    script = Script(
        args=args | {"report_to": ["tensorboard"]},
        extras=lambda _: {"eval_dataset": text_rows(3), "callbacks": [transformers.EarlyStoppingCallback(1, 10.0)]},
        run=run,
    )
    assert_matches_reference(script, PP2, STAGE3)
