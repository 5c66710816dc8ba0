"""TRL's trainers skip padding and share prefixes by default, in all their models, and keep TRL's results."""

import dataclasses

import numpy as np
import pytest
import torch
from parity import CP2, PP2, SP2, STAGE3, TP2, tiny_model
from trl_runs import Run, assert_all_match, reward, rows_for

pytest.importorskip("trl")
STEM = "".join(f"w{index} " for index in range(21, 33))


def with_long_prompts(method, num_rows=8):
    def lengthen(row):
        if "messages" in row:
            return {"messages": [{"role": "user", "content": STEM + row["messages"][0]["content"]}, row["messages"][1]]}
        return {"prompt": STEM + row["prompt"]}

    sizes = {"train_dataset": num_rows, "eval_dataset": 4}
    return lambda _: {name: rows_for(method, count).map(lengthen) for name, count in sizes.items()}


def leaves_out(num_frozen, is_expected=True):
    """Each frozen model, and the trained one, computed fewer tokens than its batches had."""

    def check(trainer):
        if not hasattr(trainer, "_frozen_tokens"):  # TRL's own
            return
        has_pairs = "chosen" in " ".join(trainer.train_dataset.column_names)
        share = trainer.state.log_history[0]["tokens/computed_share"]
        assert share < (0.6 if has_pairs else 1) if is_expected else share == 1, (type(trainer).__mro__[:4], share)
        mappers = [each.mapper for each in trainer._frozen_tokens.shortcuts.values()]
        has_last_layer = trainer.accelerator.topology.pipeline.size == 1
        assert len(mappers) == num_frozen
        assert not has_last_layer or all(bool(each.num_skipped) == is_expected for each in mappers)

    return check


def run_of(method, num_frozen, **settings):
    return Run(method, extras=with_long_prompts(method), after=leaves_out(num_frozen), **settings)


class ReadsPadding:
    def _compute_loss(self, model, inputs, return_outputs):
        labels = inputs["input_ids"].where(inputs["completion_mask"] > 0, -100)
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], labels=labels).logits
        return super()._compute_loss(model, inputs, return_outputs) + torch.square(logits).mean()


def test_dpo_leaves_tokens_out_unless_its_loss_is_the_users():
    def with_another_reference(models):  # between equal models, rounding would decide the first step's accuracy
        return with_long_prompts("DPO")(models) | {"ref_model": tiny_model(num_hidden_layers=2, seed=1)}

    own_loss = Run("DPO", extras=with_another_reference, mixin=ReadsPadding, after=leaves_out(1, is_expected=False))
    assert_all_match((run_of("DPO", 1), [{}]), (own_loss, [{}]), ranks=1)


@pytest.mark.wide
def test_every_trainer_leaves_tokens_out():
    counts = {"SFT": 0, "KTO": 1, "ORPO": 0, "Reward": 0, "GKD": 1, "Distillation": 1, "GRPO": 2, "RLOO": 2}
    runs = [run_of(method, count) for method, count in counts.items()]
    runs += [
        run_of("DPO", 0, lora=True),
        run_of("DPO", 1, policy="mixture"),
        run_of("DPO", 0, args={"precompute_ref_log_probs": True}),
    ]
    assert_all_match(*((run, [{}]) for run in runs), ranks=1)


def fixed_completions(prompts, trainer):
    """Each depends on its prompt and on its place in the group, and so on no layout."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    first = trainer.accelerator.process_index * len(prompts)
    randoms = [np.random.default_rng([*ids, (first + place) % 2]) for place, ids in enumerate(prompt_ids)]
    completions = [[*each.integers(20, 60, each.integers(1, 6)).tolist(), 2] for each in randoms]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def grouped(is_regrouped=True, method="GRPO", **args):
    """Prompts that differ from their first word on, with two completions each, in micro-batches of two."""

    def extras(_):
        rows = rows_for(method, 12).map(lambda row: {"prompt": row["prompt"] + STEM})
        rollouts = {"rollout_func": fixed_completions} if method == "GRPO" else {}
        return {"train_dataset": rows, "reward_funcs": reward} | rollouts

    def check(trainer):
        if (share := trainer.state.log_history[0].get("tokens/computed_share")) is not None:
            assert (share < 0.6) == is_regrouped, (args, share)

    return Run(method, args=args, extras=extras, after=check, samples=method == "GRPO")


def test_a_prompts_completions_share_a_micro_batch_and_the_metrics_stay():
    clipping = {"num_iterations": 2, "epsilon": 0.01, "loss_type": "dr_grpo"}
    assert_all_match((grouped(**clipping), [{}]), (grouped(False, loss_type="bnpo"), [{}]), ranks=1)


@pytest.mark.wide
def test_rows_move_only_within_a_step_and_where_the_loss_allows():
    three_steps = {"max_steps": 3}
    runs = [
        *(grouped(loss_type=each) for each in ("dapo", "grpo", "cispo", "sapo", "luspo", "vespo")),
        grouped(method="RLOO"),
        grouped(steps_per_generation=2),
        dataclasses.replace(grouped(steps_per_generation=6, **three_steps), after=None),  # which span steps
        grouped(False, top_entropy_quantile=0.5),
        grouped(False, entropy_coef=0.1),
        dataclasses.replace(grouped(False), policy="mixture"),
    ]
    assert_all_match(*((run, [{}]) for run in runs), ranks=1)


@pytest.mark.wide
def test_groups_stay_together_on_split_models():
    assert_all_match((grouped(num_iterations=2, epsilon=0.01), [{}, STAGE3, TP2, PP2]))


@pytest.mark.wide
def test_split_models_leave_tokens_out():
    assert_all_match((run_of("DPO", 1), [STAGE3, SP2, PP2, CP2]), (run_of("GRPO", 2), [PP2]))
