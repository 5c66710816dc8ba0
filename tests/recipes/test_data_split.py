"""Each row is used once an epoch, and counted once, on any layout."""

import functools
import itertools
import random

import datasets
import numpy as np
import pytest
import torch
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

EPOCHS = {"max_steps": -1, "num_train_epochs": 2, "include_num_input_tokens_seen": "non_padding"}


@pytest.mark.parametrize("num_rows", [1, 11, 17])
@pytest.mark.wide(but=["11"])
def test_short_last_steps_and_the_counts(num_rows):
    for script in (Script(), family("bert", task="SequenceClassification")):
        script = script.but(rows=script.rows[:num_rows], args=EPOCHS)
        assert_matches_reference(script, {}, STAGE3, PP2 | STAGE1, SP2, ranks=4)


@pytest.mark.parametrize(
    "script",
    [
        Script(rows=datasets.Dataset.from_list(text_rows(13)), args=EPOCHS | {"dataloader_drop_last": True}),
        Script(args=EPOCHS | {"train_sampling_strategy": "group_by_length"}),
        Script(args=EPOCHS | {"data_seed": 5, "dataloader_num_workers": 2, "dataloader_persistent_workers": True}),
        Script(args=EPOCHS | {"accelerator_config": {"use_seedable_sampler": False}}),
    ],
    ids=["datasets", "by length", "workers", "global generator"],
)
@pytest.mark.wide(but=["by length"])
def test_datasets_and_samplers(script):
    assert_matches_reference(script, {}, TP2)


@pytest.mark.parametrize("num_rows", [9, 13])
@pytest.mark.wide(but=["13"])
def test_streams_that_end_unevenly(num_rows):
    def train(trainer):
        trainer.train()
        for log in trainer.state.log_history:
            del log["epoch"]  # of a stream it is a share of max_steps, in one replica's micro-batches

    rows = text_rows(num_rows)
    shuffled = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3).shuffle(seed=1)
    for stream in (Streamed(rows), shuffled):
        assert_matches_reference(Script(rows=stream, args={"max_steps": 4}, run=train), STAGE3, PP2)


class OwnLoader:
    def get_train_dataloader(self):
        sampler = torch.utils.data.WeightedRandomSampler(range(1, 25), 10, generator=torch.Generator().manual_seed(3))
        return self.accelerator.prepare(
            torch.utils.data.DataLoader(self.train_dataset, 3, sampler=sampler, collate_fn=collate)
        )


class UnpreparedBatches:
    def get_train_dataloader(self):
        return [collate(self.train_dataset[start : start + 3]) for start in range(0, 15, 3)]

    def get_batch_samples(self, epoch_iterator, num_batches, device):
        batches = list(itertools.islice(epoch_iterator, num_batches))
        return batches, sum(batch["attention_mask"].sum() for batch in batches)


@pytest.mark.parametrize("mixin", [OwnLoader, UnpreparedBatches])
def test_a_subclass_writes_its_loader_for_one_process(mixin):
    assert_matches_reference(Script(mixin=mixin, args={"max_steps": 3}), {}, PP2)


def test_samplers_that_differ_by_rank_are_refused():
    class Splits:
        def _get_train_sampler(self, dataset):
            return torch.utils.data.DistributedSampler(dataset)

    class Unseeded:
        def _get_train_sampler(self, dataset):
            return np.random.default_rng(self.args.process_index).permutation(len(dataset)).tolist()

    assert_refused(Script(mixin=Splits), {}, "DistributedSampler")
    assert_refused(Script(mixin=Unseeded), {}, "different orders")


def masking(rows, draw):
    batch = collate(rows)
    batch["input_ids"][:, 1] = 3 + int(60 * draw())
    return batch


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.wide(but=["0"])
def test_a_random_collator_gives_the_batches_of_one_process(num_workers):
    collator = functools.partial(masking, draw=lambda: (random.random() + np.random.rand() + torch.rand(())) / 3)
    script = Script(args=EPOCHS | {"dataloader_num_workers": num_workers}, extras={"data_collator": collator})
    assert_matches_reference(script, TP2, PP2)


def test_an_unseeded_collator_gives_a_replica_one_batch():
    class Notes:
        def compute_loss(self, model, inputs, **kwargs):
            self.seen.append(inputs["input_ids"].tolist())
            return super().compute_loss(model, inputs, **kwargs)

    def train(trainer):
        trainer.seen = []
        trainer.train()
        return trainer.seen

    collator = functools.partial(masking, draw=lambda: np.random.default_rng().random())
    seen = on_ranks(Script(mixin=Notes, extras={"data_collator": collator}), TP2 | PP2, train, ranks=4)
    assert len(seen[0]) == 8 and seen == [seen[0]] * 4


def test_micro_batches_without_labels():
    rows = text_rows(16)
    for row in rows[2:6] + rows[8:]:
        row["labels"] = [-100] * len(row["labels"])
    script = Script(rows=rows, args={"train_sampling_strategy": "sequential", "max_steps": 1})
    assert_matches_reference(script, STAGE3, SP2, PP2)
    for log in on_ranks(
        script.but(args=script.args | {"max_steps": 2}), TP2, lambda t: (t.train(), t.state.log_history[1])[1]
    ):
        assert (log["loss"], log["grad_norm"]) == (0, 0)


def test_samples_a_second_count_each_row_once():
    def num_samples(trainer):
        metrics = trainer.train().metrics
        return metrics["train_samples_per_second"] / metrics["train_steps_per_second"]

    assert on_ranks(Script(), TP2, num_samples, ranks=4) == [pytest.approx(8, rel=0.02)] * 4
