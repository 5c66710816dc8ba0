"""`auto_parallel=True`, on real ranks."""

import contextlib
import dataclasses
import functools
import io
import tempfile

import pytest
import transformers
from parity import TRAINING, Script, UnknownOptimizer, assert_alike, collate, text_rows, tiny_model
from ranks import run_ranks

from strategies.costs import Link
from trainer_ext import AutoParallelArguments, AutoParallelTrainer
from trainer_ext.planner import auto
from trainer_ext.planner.devices import DEVICES

FIELDS = ("tensor_parallel_degree", "pipeline_parallel_degree", "sharding", "sharding_parallel_degree")
# Sending gradients costs more than anything else, so a layout without replicas wins.
SLOW_LINK = dataclasses.replace(DEVICES["cpu"], inside=Link(1e4, 0, 0))


def train(settings, device=None, build=tiny_model, trainer_class=AutoParallelTrainer, by_init=False, **extras):
    """Two rows, two micro-batches and two ranks make a global batch of 8."""
    if device is not None:
        auto.calibrate = lambda *_: device
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
        args = AutoParallelArguments(folder, **TRAINING | settings, gradient_accumulation_steps=2, auto_parallel=True)
        model = {"model_init": lambda: build()} if by_init else {"model": build()}
        try:
            trainer = trainer_class(**model, **extras, args=args, train_dataset=text_rows(), data_collator=collate)
        except ValueError as error:
            return {"refusal": str(error)}
        trainer.train()
    return {
        "layout": {name: getattr(args, name) for name in FIELDS},
        "checkpoints": args.activation_checkpointing,
        "batch": (args.per_device_train_batch_size, args.gradient_accumulation_steps * args.dataset_world_size),
        "again": dataclasses.replace(args).gradient_accumulation_steps == args.gradient_accumulation_steps,
        "logs": steps_of(trainer),
        "printed": output.getvalue(),
    }


def steps_of(trainer):
    return [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]


def outcomes(*cases):
    """What rank 0 got in each case, which is what rank 1 got."""
    first, second = run_ranks(2, lambda: [case() for case in cases])
    for own, other in zip(first, second, strict=True):
        assert "auto_parallel chose" not in other.pop("printed", "")
        assert {name: value for name, value in own.items() if name != "printed"} == other
    return first


def test_any_choice_trains_like_one_process_and_keeps_what_was_set():
    def reference():
        with tempfile.TemporaryDirectory() as folder:
            trainer = Script().trainer(None, folder)
            trainer.train()
            return steps_of(trainer)

    (want,) = run_ranks(1, reference)
    measured, slow, sharded, sequence, chunked, unsplit = results = outcomes(
        functools.partial(train, {}),
        functools.partial(train, {}, SLOW_LINK),
        functools.partial(train, {"sharding": "zero2", "activation_checkpointing": True}, SLOW_LINK),
        functools.partial(train, {"sequence_parallel": True}, SLOW_LINK),
        functools.partial(train, {"virtual_pp_degree": 2}, DEVICES["cpu"]),
        functools.partial(train, dict.fromkeys(FIELDS[:2], 1) | {"sharding": "none"}, SLOW_LINK),
    )
    for result in results:
        assert result["batch"] == (2, 4)
        assert result["again"]
        assert_alike(result["logs"], want)
    assert "keeps the global batch at 8" in measured["printed"]
    assert "13 tokens a row" in measured["printed"]
    assert (slow["layout"]["pipeline_parallel_degree"], slow["checkpoints"]) == (2, False)
    assert (list(sharded["layout"].values()), sharded["checkpoints"]) == ([1, 1, "stage2", 2], True)
    assert sequence["layout"]["tensor_parallel_degree"] == 2
    assert chunked["layout"]["pipeline_parallel_degree"] == 2
    assert list(unsplit["layout"].values()) == [1, 1, None, 1]


def test_it_proposes_only_what_the_model_and_the_trainer_support():
    class OwnStep(AutoParallelTrainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs).clone()

    def albert():  # its layers share their weights
        sizes = {"vocab_size": 67, "embedding_size": 8, "hidden_size": 16, "intermediate_size": 16}
        return transformers.AlbertForMaskedLM(
            transformers.AlbertConfig(**sizes, num_attention_heads=2, num_hidden_layers=2)
        )

    own_step, whole_matrices, untraced, impossible, cramped = outcomes(
        functools.partial(train, {}, SLOW_LINK, trainer_class=OwnStep, by_init=True),
        functools.partial(
            train, {"pipeline_parallel_degree": 1}, SLOW_LINK, optimizer_cls_and_kwargs=(UnknownOptimizer, {})
        ),
        functools.partial(train, {}, SLOW_LINK, albert),
        functools.partial(
            train,
            {"tensor_parallel_degree": 2},
            SLOW_LINK,
            functools.partial(tiny_model, num_attention_heads=1, num_key_value_heads=1),
        ),
        functools.partial(train, {}, dataclasses.replace(SLOW_LINK, memory_bytes=2e5)),
    )
    assert own_step["layout"]["pipeline_parallel_degree"] == 1  # which this link would otherwise call for
    assert list(whole_matrices["layout"].values()) == [1, 1, None, 1]
    assert "UnknownOptimizer may need whole matrices" in whole_matrices["printed"]
    assert list(untraced["layout"].values())[:2] == [1, 1]
    assert "Only data parallelism and sharding" in untraced["printed"]
    assert "too few" in impossible["refusal"]
    assert "Nothing fits on 2 x cpu" in cramped["refusal"]


def test_it_sends_tokens_to_experts_whose_gradients_would_cost_more():
    build = functools.partial(tiny_model, "mixtral", intermediate_size=512)
    settings = {"pipeline_parallel_degree": 1, "tensor_parallel_degree": 1}
    chosen, without, dense = outcomes(
        functools.partial(train, settings, SLOW_LINK, build),
        functools.partial(train, settings | {"expert_parallel_degree": 1}, SLOW_LINK, build),
        functools.partial(train, {"expert_parallel_degree": 2}, SLOW_LINK),
    )
    assert "experts over 2" in chosen["printed"] and "experts over" not in without["printed"]
    assert_alike(chosen["logs"], without["logs"])
    assert "LlamaForCausalLM has none" in dense["refusal"]


def test_open_settings_stay_open_until_the_trainer_is_built(tmp_path):
    args = AutoParallelArguments(str(tmp_path), auto_parallel=True)
    assert (args.tensor_parallel_degree, args.sequence_parallel, args.activation_checkpointing) == (-1, None, None)
    with pytest.raises(ValueError, match="known once the trainer is built"):
        _ = args.dataset_rank
    with pytest.raises(ValueError, match="There is no sharding named"):
        AutoParallelArguments(str(tmp_path), auto_parallel=True, sharding="stage9")
