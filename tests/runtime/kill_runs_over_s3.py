"""100 seeded kills of ranks that save to S3. `make test-faults-s3` runs this; it is too long for `make test`.

Each attempt resumes with "auto", in new working folders. The server counts the requests that write or delete, and at a
seeded one it kills a rank, before or after that request takes effect. In a quarter of the kills it goes down too.
"""

import functools
import itertools
import os
import random
import tempfile
import threading
import time

import pytest
import torch
from kill_runs import SEED, Journal, StopAt
from object_store import S3Server, use_s3
from parity import ADAMW, PP2, STAGE1, STAGE3, TP2, Script, saved_weights, text_rows, tiny_model
from ranks import _context, _rank_main, cloudpickle, free_port, run_ranks

KILLS_IN_RUN = 20
REQUESTS_TO_CHOOSE_FROM = 50  # a start and two saves, with the deletions
LAYOUTS = {
    "data": {},
    "stage1": STAGE1 | {"async_save": True},
    "stage3": STAGE3,
    "tensor": TP2 | {"async_save": True},
    "pipeline": PP2,
}
SCRIPT = Script(
    functools.partial(tiny_model, "gpt2", num_hidden_layers=2, dropout=0.1),
    text_rows(26),
    ADAMW | {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 200},
    micro_batches=2,
)
_context.set_forkserver_preload(["preload", "s3fs"])


def train(folder, port, layout, last_step=200):
    use_s3(port)
    os.chdir(tempfile.mkdtemp(dir=folder))
    trainer = SCRIPT.but(extras={"callbacks": [Journal(folder), StopAt(last_step)]}).trainer(layout, "out")
    Journal(folder).listen()
    trainer.train(resume_from_checkpoint="auto")
    return trainer


def finish(folder, port, layout, step):
    resumed = train(folder, port, layout, step)
    resumed.save_model(folder / "resumed")
    unbroken = SCRIPT.but(args=SCRIPT.args | {"save_strategy": "no"}).trainer(layout, folder / "unbroken")
    unbroken.add_callback(StopAt(step))
    unbroken.train()
    unbroken.save_model()
    return [[log["loss"] for log in each.state.log_history if "loss" in log] for each in (resumed, unbroken)]


def run_until_killed(server, chance, scratch, *args):
    task, port = cloudpickle.dumps((train, args, {})), free_port()
    ranks = [_context.Process(target=_rank_main, args=(task, rank, 2, port, scratch, "cpu")) for rank in range(2)]
    victim, goes_down = chance.choice(ranks), chance.random() < 0.25
    countdown, is_killed = itertools.count(chance.randrange(REQUESTS_TO_CHOOSE_FROM), -1), threading.Event()

    def kill(request):
        if request.method in ("PUT", "POST", "DELETE") and next(countdown) == 0:
            if goes_down:
                server.stop()
            victim.kill()
            is_killed.set()
            return 500

    hook = chance.choice(["before", "after"])
    setattr(server, hook, kill)
    try:
        for process in ranks:
            process.start()
        assert is_killed.wait(120), [file.read_text() for file in scratch.glob("*.error")]
        time.sleep(chance.uniform(0, 0.1))  # until a launcher would kill the other
    finally:
        for process in ranks:
            process.kill()
            process.join()
    setattr(server, hook, lambda _: None)
    if goes_down:
        server.start()


@pytest.mark.parametrize("name", LAYOUTS)
def test_kills_lose_nothing(tmp_path, name):
    chance, journal, server = random.Random(f"{SEED} {name}"), Journal(tmp_path), S3Server()
    url = server.new_url()
    layout = LAYOUTS[name] | {"checkpoint_dir": url}
    server.put(f"{url}/checkpoint-999/predictions.txt", b"a user's")
    for number in range(KILLS_IN_RUN):
        (scratch := tmp_path / str(number)).mkdir()
        safe, num_begun = max(journal.steps("safe") + journal.steps("began"), default=0), len(journal.steps("began"))
        run_until_killed(server, chance, scratch, tmp_path, server.port, layout)
        assert all(step >= safe for step in journal.steps("began")[num_begun:])
    safe = max(journal.steps("safe") + journal.steps("began"))
    (resumed, unbroken), _ = run_ranks(2, finish, tmp_path, server.port, layout, safe + 3)
    assert journal.steps("began")[-1] >= safe > 0 and resumed == unbroken
    got, want = saved_weights(tmp_path / "resumed"), saved_weights(tmp_path / "unbroken")
    assert want and got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)
    assert server.top_names(url) == sorted([f"checkpoint-{safe + 3}", "checkpoint-999"])
    assert "damaged" not in journal.file.read_text() and "differs" not in journal.file.read_text()
    server.stop()
