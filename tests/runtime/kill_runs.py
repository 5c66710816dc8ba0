"""200 seeded kills over all the axes. `make test-faults` runs this; it is too long for `make test`.

Each attempt resumes with "auto", and one of its ranks kills itself: just before one of its operations on the output
folder, or at a random time. The others are then killed as a launcher would.
"""

import functools
import itertools
import logging
import multiprocessing.connection
import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import transformers
from object_store import mount_bucket
from parity import ADAMW, PP2, SP2, STAGE1, STAGE2, STAGE3, TP2, Script, saved_weights, text_rows, tiny_model
from ranks import _context, _rank_main, cloudpickle, free_port, run_ranks

SEED, KILLS_IN_RUN = int(os.environ.get("KILL_SEED", 0)), 10
LAYOUTS = {
    "data": (2, {}),
    "stage1": (2, STAGE1),
    "stage2": (2, STAGE2),
    "stage3": (2, STAGE3),
    "tensor": (2, TP2),
    "sequence": (2, SP2),
    "pipeline": (2, PP2),
    "zero bubble": (2, PP2 | {"pipeline_schedule_mode": "ZBH1"}),
    "data, stage3": (4, STAGE3 | {"sharding_parallel_degree": 2}),
    "tensor, pipeline": (4, TP2 | PP2),
}
SCRIPT = Script(
    functools.partial(tiny_model, "gpt2", num_hidden_layers=2, dropout=0.1),
    text_rows(26),
    ADAMW | {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 40},
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Journal(transformers.TrainerCallback):
    """Rank 0 notes where each attempt began, and which checkpoints it was told are safe."""

    def __init__(self, folder):
        self.file = folder / "journal"

    def note(self, *words):
        if os.environ["RANK"] == "0":
            with self.file.open("a") as file:
                file.write(" ".join(map(str, words)).replace("\n", " ") + "\n")

    def listen(self):
        handler = logging.Handler()
        handler.emit = lambda record: self.note("said", record.getMessage())
        logging.getLogger("transformers.trainer_ext").addHandler(handler)

    def on_train_begin(self, args, state, control, **kwargs):
        self.note("began", state.global_step)

    def on_save(self, args, state, control, **kwargs):
        self.note("safe", state.global_step - args.async_save)

    def steps(self, word):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return [int(line.split()[1]) for line in lines if line.startswith(word)]


class Killer(transformers.TrainerCallback):
    def __init__(self, out, num_operations, seconds):
        self.seconds, self.num_steps, count = seconds, 0, itertools.count(1)

        def watch(event, arguments):
            is_change = event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & os.O_WRONLY)
            is_change = is_change and str(arguments[0]).startswith(str(out))
            if (is_change or event in ("os.remove", "os.rmdir")) and next(count) == num_operations:
                die()

        sys.addaudithook(watch)

    def on_step_begin(self, args, state, control, **kwargs):
        self.num_steps += 1
        if self.num_steps == 1 and self.seconds is not None:
            threading.Timer(self.seconds, die).start()
        if self.num_steps == 3:
            die()


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step >= self.step


def build(folder, layout, on_bucket):
    if on_bucket:
        mount_bucket(folder / "out")
    Journal(folder).listen()
    return SCRIPT.but(extras={"callbacks": [Journal(folder)]}).trainer(layout, folder / "out")


def attempt(folder, layout, on_bucket, victim, moment):
    trainer = build(folder, layout, on_bucket)
    if int(os.environ["RANK"]) == victim:
        trainer.add_callback(Killer(folder / "out", *moment))
    trainer.train(resume_from_checkpoint="auto")


def finish(folder, layout, on_bucket, step):
    resumed = build(folder, layout, on_bucket)
    resumed.add_callback(StopAt(step))
    resumed.train(resume_from_checkpoint="auto")
    resumed.save_model(folder / "resumed")
    unbroken = SCRIPT.but(args=SCRIPT.args | {"save_strategy": "no"}).trainer(layout, folder / "unbroken")
    unbroken.add_callback(StopAt(step))
    unbroken.train()
    unbroken.save_model()
    return [[log["loss"] for log in each.state.log_history if "loss" in log] for each in (resumed, unbroken)]


def run_until_killed(size, victim, scratch, chance, *args):
    task, port = cloudpickle.dumps((attempt, args, {})), free_port()
    ranks = [
        _context.Process(target=_rank_main, args=(task, rank, size, port, scratch, "cpu")) for rank in range(size)
    ]
    try:
        for process in ranks:
            process.start()
        multiprocessing.connection.wait([process.sentinel for process in ranks], 180)
        ranks[victim].join(10)
        assert ranks[victim].exitcode == -signal.SIGKILL, [file.read_text() for file in scratch.glob("*.error")]
        time.sleep(chance.uniform(0, 0.05))
    finally:
        for process in ranks:
            process.kill()
            process.join()


@pytest.mark.parametrize("on_bucket", [False, True], ids=["disk", "bucket"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_kills_lose_nothing(tmp_path, name, on_bucket):
    chance, journal, (size, layout) = random.Random(f"{SEED} {name} {on_bucket}"), Journal(tmp_path), LAYOUTS[name]
    layout = layout | {"async_save": (list(LAYOUTS).index(name) + on_bucket + SEED) % 2 == 1}
    for number in range(KILLS_IN_RUN):
        (scratch := tmp_path / str(number)).mkdir()
        victim = chance.choice([0, chance.randrange(size)])  # rank 0 commits and deletes
        at_operation = chance.randint(1, 20 if victim else 110), None
        moment = chance.choice([at_operation, at_operation, (None, chance.uniform(0, 0.3))])
        safe, num_begun = max(journal.steps("safe"), default=0), len(journal.steps("began"))
        run_until_killed(size, victim, scratch, chance, tmp_path, layout, on_bucket, victim, moment)
        assert all(step >= safe for step in journal.steps("began")[num_begun:])
    safe = max(journal.steps("safe") + journal.steps("began"))
    (resumed, unbroken), *_ = run_ranks(size, finish, tmp_path, layout, on_bucket, safe + 3)
    assert journal.steps("began")[-1] >= safe > 0 and resumed == unbroken
    got, want = saved_weights(tmp_path / "resumed"), saved_weights(tmp_path / "unbroken")
    assert want and got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)
    assert os.listdir(tmp_path / "out") == [f"checkpoint-{safe + 3}"]
    assert "damaged" not in journal.file.read_text() and "differs" not in journal.file.read_text()
