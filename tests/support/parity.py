"""Tiny models and data, trained on a layout and by their reference run: the upstream `Trainer` in one process."""

import functools
import itertools
import re
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers
from ranks import DEVICE, run_ranks, use_native_collectives
from safetensors.torch import load_file

VOCABULARY = 67  # prime, so that no degree divides it
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
WITHOUT_GROUPED_HEADS = {"gpt2", "gpt_neox", "gptj", "opt", "bloom", "falcon", "bert", "roberta", "distilbert"}
# SGD without clipping: Adam and clipping would both hide a wrong scale.
TRAINING = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": DEVICE == "cpu",
}
ADAMW = {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.3}
TP2, PP2 = {"tensor_parallel_degree": 2}, {"pipeline_parallel_degree": 2}
CP2 = {"context_parallel_degree": 2}
SP2 = TP2 | {"sequence_parallel": True}
STAGE1, STAGE2, STAGE3 = ({"sharding": f"stage{stage}"} for stage in (1, 2, 3))


def tiny_model(family="llama", task="CausalLM", seed=0, dropout=0.0, lora=None, **config):
    """Biases, norms and LoRA's B are randomised, since zeros and ones hide faults."""
    torch.manual_seed(seed)
    sizes = dict(SIZES)
    if family in WITHOUT_GROUPED_HEADS:
        del sizes["num_key_value_heads"], sizes["head_dim"]
    config = transformers.AutoConfig.for_model(family, **sizes | config)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0 if "layer" in name else dropout)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **lora))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or "lora_B" in name:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def text_rows(count=24, task="CausalLM", lengths=(4, 14), seed=0):
    """Rows differ in length, and in how many of their tokens have a label."""
    generator, rows = np.random.default_rng(seed), []
    for _ in range(count):
        ids = generator.integers(3, VOCABULARY, generator.integers(*lengths)).tolist()
        unlabelled = int(generator.integers(0, max(len(ids) - 1, 1)))
        labels = [-100] * unlabelled + ids[unlabelled:]
        rows.append({"input_ids": ids, "labels": ids[0] % 2 if task == "SequenceClassification" else labels})
    return rows


def collate(rows, side="right"):
    def padded(name, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, value, side)

    ids, is_per_token = padded("input_ids", 0), isinstance(rows[0]["labels"], list)
    labels = padded("labels", -100) if is_per_token else torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def packed(rows):
    """One row of documents, told apart by their position ids alone."""
    batch = {key: torch.tensor([[token for row in rows for token in row[key]]]) for key in ("input_ids", "labels")}
    return batch | {"position_ids": torch.tensor([[i for row in rows for i in range(len(row["input_ids"]))]])}


class UnknownOptimizer(torch.optim.Adafactor):
    """With a step of its own, it may need all of a matrix, or all matrices at once."""

    def step(self, closure=None):
        return super().step(closure)


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@dataclass
class Script:
    """A user's script, with its two names left open."""

    model: Any = tiny_model  # builds it
    rows: Any = field(default_factory=text_rows)
    args: dict = field(default_factory=dict)
    mixin: type | None = None  # the user's overrides
    extras: Any = None  # more arguments of the trainer, or a function from the model to them
    run: Any = None  # takes the trainer, in place of `train()`; what it returns is compared too
    micro_batches: int = 4  # in a step, over all replicas

    def but(self, **changes):
        return replace(self, **changes)

    def trainer(self, layout, folder):
        """The upstream one where `layout` is None."""
        import trainer_ext

        settings = TRAINING | self.args | {"output_dir": str(folder)}
        if layout is None:
            base = transformers.Trainer
            args = transformers.TrainingArguments(**settings, gradient_accumulation_steps=self.micro_batches)
        else:
            base = trainer_ext.AutoParallelTrainer
            replicas = trainer_ext.AutoParallelArguments(**settings, **layout).dataset_world_size
            steps = self.micro_batches // replicas
            args = trainer_ext.AutoParallelArguments(**settings, **layout, gradient_accumulation_steps=steps)
        model = self.model()
        extras = self.extras(model) if callable(self.extras) else self.extras or {}
        cls = type("UsersTrainer", (self.mixin, base), {}) if self.mixin else base
        trainer = cls(**{"model": model, "args": args, "train_dataset": self.rows, "data_collator": collate} | extras)
        assert trainer.args.device.type == ("cpu" if settings["use_cpu"] else DEVICE)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def outcome(self, layout, folder):
        trainer = self.trainer(layout, folder)
        if layout is None:
            trainer.save_model(f"{folder}/start")
        returned = self.run(trainer) if self.run else trainer.train().training_loss
        trainer.save_model(f"{folder}/end")
        differ = re.compile(r"^(experts|tokens)/|(_runtime|_per_second|_preparation_time)$").search
        logs = [{k: v for k, v in log.items() if not differ(k)} for log in trainer.state.log_history]
        return {"logs": logs, "returned": returned}


class WithNativeCollectives(Script):
    def trainer(self, layout, folder):
        use_native_collectives()
        return super().trainer(layout, folder)


def saved_weights(folder):
    from pathlib import Path

    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_alike(got, want, tolerance=2e-4, where="result"):
    if isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_alike(got[key], want[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            assert_alike(one, other, tolerance, f"{where}[{index}]")
    elif want is None or isinstance(want, str):
        assert got == want, where
    else:
        assert np.shape(got) == np.shape(want), where
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=where)


def assert_same_updates(folder, reference_folder, tolerance):
    start, want, got = map(saved_weights, (f"{reference_folder}/start", f"{reference_folder}/end", f"{folder}/end"))
    assert got.keys() == want.keys()
    updates = {name: (want[name].double() - start[name].double()).norm() for name in want}
    assert max(updates.values()) > 0, "the reference run didn't train"
    for name, update in updates.items():
        assert got[name].shape == want[name].shape, name
        error = (got[name].double() - want[name].double()).norm() / max(update, 0.01 * max(updates.values()))
        assert error < tolerance, f"the update of {name} is off by {error:.1e}"


def assert_matches_reference(script, *layouts, ranks=2, tolerance=2e-4):
    """On each layout, every rank's logs and results, and every saved tensor's update, are the reference run's."""
    with tempfile.TemporaryDirectory() as folder:
        (want,) = run_ranks(1, script.outcome, None, f"{folder}/twin")
        everyones = run_ranks(ranks, lambda: [script.outcome(each, f"{folder}/{i}") for i, each in enumerate(layouts)])
        for index, layout in enumerate(layouts):
            try:
                for outcomes in everyones:
                    assert_alike(outcomes[index], want, tolerance)
                assert_same_updates(f"{folder}/{index}", f"{folder}/twin", 5 * tolerance)
            except AssertionError as error:
                error.add_note(f"on {ranks} ranks with {layout}")
                raise


def compare_all(scripts, layouts, folder, ranks):
    def train_all(layout, side):
        return {name: script.outcome(layout, folder / name / side) for name, script in scripts.items()}

    (want,) = run_ranks(1, train_all, None, "twin")
    for outcomes in run_ranks(ranks, lambda: [train_all(layout, str(i)) for i, layout in enumerate(layouts)]):
        assert_alike(outcomes, [want] * len(layouts))
    for name, index in itertools.product(scripts, range(len(layouts))):
        assert_same_updates(folder / name / str(index), folder / name / "twin", 1e-3)


def on_ranks(script, layout, function, ranks=2):
    """Each rank's `function(trainer)`."""
    with tempfile.TemporaryDirectory() as folder:
        return run_ranks(ranks, lambda: function(script.trainer(layout, folder)))


def assert_refused(script, layout, *phrases, ranks=2):
    """Every rank raises the same error, which has all the phrases, and no step was taken."""

    def attempt(folder):
        trainer = None
        try:
            trainer = script.trainer(layout, folder)
            script.run(trainer) if script.run else trainer.train()
        except ValueError as error:
            return str(error), trainer.state.global_step if trainer else 0
        return "nothing was refused", None

    with tempfile.TemporaryDirectory() as folder:
        results = run_ranks(ranks, attempt, folder)
    assert results == [(results[0][0], 0)] * ranks
    for phrase in phrases:
        assert phrase in results[0][0], results[0][0]


def family(name, **settings):
    task = settings.get("task", "CausalLM")
    return Script(functools.partial(tiny_model, name, **settings), text_rows(task=task))
