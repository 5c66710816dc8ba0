"""A stream with `state_dict` resumes with the same rows, and where its state allows, without being read again."""

import functools
import multiprocessing
import random

import datasets
import pytest
import torch
import transformers
from parity import ADAMW, Script, collate, tiny_model
from ranks import run_ranks
from test_trust import listening

NUM_ROWS, STEP = 300, 30  # 8 rows a step, so an epoch ends after 38
MODEL = functools.partial(tiny_model, num_hidden_layers=1, hidden_size=8, intermediate_size=8)
WORKERS = {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}


def row_of(number, noise=0):
    ids = [3 + number // 60, 3 + number % 60, 3 + noise]
    return {"input_ids": ids, "labels": ids}


class Counted(torch.utils.data.IterableDataset):
    """It draws from Python's generator, counts its own epochs, and gives its workers unequal shares."""

    num_read = None  # shared with the workers

    def __init__(self):
        self.epoch = self.next = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        numbers = [number for number in range(NUM_ROWS) if not worker or (number % 3 == 0) == worker.id]
        while self.next < len(numbers):
            self.next += 1
            yield count(row_of(numbers[self.next - 1], random.randrange(20) + self.epoch))
        self.next = 0
        self.epoch += 1

    def state_dict(self):
        return {"next": self.next, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class NeverForgets(Counted):
    start = 0

    def __iter__(self):
        for number in range(self.start, NUM_ROWS):
            self.next = number + 1
            yield count(row_of(number))

    def load_state_dict(self, state):
        self.start = state["next"]


class Lies(Counted):
    def load_state_dict(self, state):
        self.next = state["next"] - 1


class HasNoPlainState(Counted):
    def state_dict(self):
        return {"file": object()}


def count(row):
    with Counted.num_read.get_lock():
        Counted.num_read.value += 1
    return row


def table(num_shards=3, start=0):
    rows = datasets.Dataset.from_list([row_of(number) for number in range(start, start + NUM_ROWS)])
    return rows.to_iterable_dataset(num_shards).map(count)


def rarely_shuffled():
    return datasets.interleave_datasets([table(), table(start=900).shuffle(1, buffer_size=50)], [0.96, 0.04], seed=3)


STREAMS = {  # each with whether its state can give the same rows
    "own": (Counted, True),
    "never forgets": (NeverForgets, True),
    "lies": (Lies, False),
    "no plain state": (HasNoPlainState, False),
    "table": (table, True),
    "filtered": (lambda: table().filter(lambda row: row["labels"][1] % 9).map(dict, batched=True, batch_size=7), True),
    "interleaved": (lambda: datasets.interleave_datasets([table(), table(start=900)], [0.7, 0.3], seed=3), True),
    "shuffled": (lambda: table().shuffle(1, buffer_size=4), False),
    "rarely shuffled": (rarely_shuffled, False),
}


class NotesRows:
    def training_step(self, model, inputs, *args, **kwargs):
        if not self.seen:
            self.num_read_at_first_step = Counted.num_read.value
        self.seen.append((self.state.global_step, inputs["input_ids"].tolist()))
        self.accelerator.backward(loss := 0 * model.lm_head.weight.sum())  # the rows are what counts
        return loss.detach()


class SavesTwice(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step in (STEP, STEP + 1)


def noisy_collate(rows):
    batch = collate(rows)
    batch["input_ids"][0, 2] += random.randrange(9)
    return batch


def train(stream, folder, resume=None, collator=noisy_collate, **args):
    Counted.num_read = multiprocessing.Value("i")
    args = ADAMW | {"save_strategy": "steps", "max_steps": 44, "logging_steps": 99} | args
    trainer = Script(MODEL, stream(), args, NotesRows, {"data_collator": collator}).trainer({}, folder)
    trainer.seen = []
    trainer.add_callback(SavesTwice)
    trainer.train(resume and str(resume))
    return trainer


def assert_resumes(name, folder, **args):
    stream, can_jump = STREAMS[name]
    want = train(stream, folder, **args).seen
    # The second resume is from a save right after the first.
    for step, source in ((STEP, folder), (STEP + 1, folder / "again")):
        with listening() as said:
            trainer = train(stream, folder / "again", source / f"checkpoint-{step}", **args)
        assert trainer.seen == [each for each in want if each[0] >= step], name
        assert (trainer.num_read_at_first_step < 100) == can_jump, (name, trainer.num_read_at_first_step)
        assert "has changed" not in "".join(said), name


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.wide(but=["own", "lies"])
def test_in_the_training_process(tmp_path, name):
    run_ranks(1, assert_resumes, name, tmp_path)


@pytest.mark.parametrize(
    ("name", "ranks", "args"),
    [
        ("own", 1, WORKERS),
        ("shuffled", 1, WORKERS),
        ("table", 2, WORKERS),
        ("table", 1, WORKERS | {"dataloader_persistent_workers": True}),
        ("own", 2, {}),
    ],
    ids=["uneven workers", "shuffled", "replicas with workers", "persistent", "replicas"],
)
@pytest.mark.wide(but=["uneven workers"])
def test_with_workers_and_replicas(tmp_path, name, ranks, args):
    run_ranks(ranks, assert_resumes, name, tmp_path, **args)


@pytest.mark.wide
def test_on_another_number_of_replicas(tmp_path):
    def rows(resume=None):
        trainer = train(table, tmp_path / str(bool(resume)), resume, collate, **WORKERS)
        return [each for each in trainer.seen if STEP <= each[0] < 37], trainer.num_read_at_first_step

    ((want, _),) = run_ranks(1, rows)
    (first, num_read), (second, _) = run_ranks(2, rows, tmp_path / f"False/checkpoint-{STEP}")
    assert (first, second) == (want[::2], want[1::2]) and num_read < 100


@pytest.mark.wide
def test_other_rows_are_noticed(tmp_path):
    def run():
        train(table, tmp_path)
        with listening() as said:
            train(lambda: table(start=7), tmp_path, tmp_path / f"checkpoint-{STEP}")
        return said

    assert "The training data has changed" in "".join(*run_ranks(1, run))
