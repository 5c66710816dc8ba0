"""Real errors, signals and kills. Forked ranks have no launcher, so they must end by themselves."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import fault_script
import pytest
import torch
import transformers
from parity import PP2, STAGE3, saved_weights, text_rows
from ranks import _context, free_port, run_ranks

from trainer_ext.weights import files

LIMIT_S = 30  # the promise
TIMEOUT_S = 300  # for a busy machine to import and train


def as_a_script(folder, rank, port, layout, settings):
    os.setpgid(0, 0)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    try:
        fault_script.train(folder, layout, **settings)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


@contextlib.contextmanager
def forked(folder, layout, **settings):
    port = free_port()
    ranks = [_context.Process(target=as_a_script, args=(folder, rank, port, layout, settings)) for rank in range(2)]
    try:
        for process in ranks:
            process.start()
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.join()


@contextlib.contextmanager
def torchrun(folder, layout, *options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", *options]
    agent = subprocess.Popen([*command, fault_script.__file__, str(folder), json.dumps(layout)])
    try:
        yield agent
    finally:
        agent.terminate()
        agent.wait()


def wait_until(condition, limit_s=TIMEOUT_S):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def progress(folder, rank):
    """The process and the step of each step that the rank has begun."""
    file = folder / f"progress-{rank}"
    return [tuple(map(int, line.split())) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def wait_for_step(folder, rank, step, ranks=None):
    """Returns the process that got there."""

    def arrivals():
        return [pid for pid, at in progress(folder, rank) if at >= step and (not ranks or pid == ranks[rank].pid)]

    wait_until(arrivals)
    return arrivals()[-1]


def exit_codes(ranks, limit_s):
    wait_until(lambda: not any(process.is_alive() for process in ranks), limit_s)
    return [process.exitcode for process in ranks]


def living_in_groups(ranks):
    states = [text.rpartition(")")[2].split() for text in map(read_if_there, Path("/proc").glob("[0-9]*/stat")) if text]
    return [state for state in states if state[0] != "Z" and int(state[2]) in [process.pid for process in ranks]]


def read_if_there(path):
    with contextlib.suppress(OSError):
        return path.read_text()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run_ranks(2, fault_script.train, folder, STAGE3, save_strategy="no")
    return saved_weights(folder / "end")


def assert_ends_as(folder, want):
    got = saved_weights(folder / "end")
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


class Mishap(transformers.TrainerCallback):
    """At the second step, the ranks in `raising` raise. The others may block, as they would in NCCL."""

    def __init__(self, raising=(), blocks=False):
        self.raising, self.blocks = raising, blocks

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1 and int(os.environ["RANK"]) in self.raising:
            raise KeyError("the first " + "cause")
        if state.global_step == 1 and self.blocks:
            time.sleep(TIMEOUT_S)


@pytest.mark.parametrize("mishap", [Mishap([1]), Mishap([0], blocks=True), Mishap([0, 1])], ids=["one", "stuck", "all"])
def test_an_error_ends_all_ranks_and_is_shown_once(tmp_path, mishap):
    with forked(tmp_path, PP2, callbacks=[mishap]) as ranks:
        wait_for_step(tmp_path, 0, 1)
        assert exit_codes(ranks, LIMIT_S) == [1, 1]
    errors = (tmp_path / "errors").read_text()
    assert (errors.count("Traceback"), errors.count("the first cause")) == (1, 1), errors


@pytest.mark.parametrize(("victim", "blocks"), [(0, True), (1, False)])
@pytest.mark.wide(but=["False"])
def test_a_kill_ends_all_ranks_and_their_workers(tmp_path, victim, blocks):
    (tmp_path / "hold-2").touch()
    with forked(tmp_path, STAGE3, callbacks=[Mishap(blocks=blocks)], dataloader_num_workers=1) as ranks:
        wait_for_step(tmp_path, victim, 1 if blocks else 2)
        ranks[victim].kill()
        (tmp_path / "hold-2").unlink()
        wait_until(lambda: not living_in_groups(ranks), LIMIT_S)
        assert exit_codes(ranks, 5)[1 - victim] == 1
    errors = (tmp_path / "errors").read_text()
    assert errors.count(f"Rank {victim} died") == 1 and "Traceback" not in errors, errors


class Freezes(transformers.TrainerCallback):
    def __init__(self, rank, whole):
        self.rank, self.whole = rank, whole

    def on_step_end(self, args, state, control, **kwargs):
        if args.process_index == self.rank and state.global_step == 2:
            os.kill(os.getpid(), signal.SIGSTOP) if self.whole else time.sleep(TIMEOUT_S)
        elif self.whole and state.global_step == 2:
            time.sleep(TIMEOUT_S)  # stuck with no limit of its own, so that only the watchdog can end it


@pytest.mark.wide
def test_a_frozen_rank_ends_the_run_and_is_named(tmp_path):
    cases = {"Rank 0 is frozen:": Freezes(0, True), "Rank 1 is frozen:": Freezes(1, True)}
    cases["Rank 1 is frozen in on_step_end, at "] = Freezes(1, False)
    with contextlib.ExitStack() as stack:  # side by side, since they mostly wait
        runs = {}
        for phrase, freezes in cases.items():
            (folder := tmp_path / str(len(runs))).mkdir()
            ranks = stack.enter_context(forked(folder, {}, callbacks=[freezes], ddp_timeout=12, save_strategy="no"))
            runs[phrase] = folder, ranks[1 - freezes.rank]
        for phrase, (folder, witness) in runs.items():
            wait_for_step(folder, 0, 1)
            assert exit_codes([witness], LIMIT_S) == [1]
            assert phrase in (folder / "errors").read_text()


class SignalledInEvaluation(transformers.TrainerCallback):
    def on_prediction_step(self, args, state, control, **kwargs):
        if args.process_index == 1 and state.global_step == 2:
            # From outside, as a launcher sends it. The loaders' workers get it too.
            subprocess.run(["sh", "-c", f"kill -TERM -{os.getpid()}"], start_new_session=True, check=True)


@pytest.mark.wide
def test_sigterm_breaks_an_evaluation_off_and_saves(tmp_path):
    args = {"enable_jit_checkpoint": True, "save_strategy": "no", "eval_strategy": "steps", "eval_steps": 2}
    args |= {"max_steps": 3, "dataloader_num_workers": 1}
    script = fault_script.SCRIPT.but(args=fault_script.SCRIPT.args | args, extras={"eval_dataset": text_rows(24)})

    def run():
        os.setpgid(0, 0)
        trainer = script.trainer(STAGE3, tmp_path)
        trainer.add_callback(SignalledInEvaluation)
        assert trainer.train().global_step == 2
        assert not any("eval_loss" in log for log in trainer.state.log_history)
        assert os.listdir(tmp_path) == ["checkpoint-2"] or os.environ["RANK"] == "1"
        script.but(run=lambda trainer: trainer.train(True)).outcome(STAGE3, tmp_path)
        script.outcome(STAGE3, tmp_path / "unbroken")

    run_ranks(2, run)
    assert_ends_as(tmp_path, saved_weights(tmp_path / "unbroken/end"))


def test_a_restart_clears_the_last_attempts_dump_signal():
    store = torch.distributed.TCPStore("127.0.0.1", port := free_port(), is_master=True, wait_for_workers=False)
    store.set("exception_dump", "\0\0\0\0")  # as NCCL's watchdog leaves it in torchrun's store

    def join():
        import resource

        from trainer_ext import AutoParallelArguments

        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_MAX_RESTARTS="1", TORCHELASTIC_USE_AGENT_STORE="True")
        assert AutoParallelArguments("out", use_cpu=True).world_size == 2
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(1024, hard)

    run_ranks(2, join)
    assert not store.check(["exception_dump"])


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.wide(but=["True"])
def test_kills_at_random_moments_lose_no_checkpoint(tmp_path, unbroken, async_save):
    chance = random.Random(async_save)
    for step in (2, 4, 6):
        (hold := tmp_path / f"hold-{step + 1}").touch()
        with forked(tmp_path, STAGE3, resume="auto", async_save=async_save) as ranks:
            wait_for_step(tmp_path, 0, step, ranks)
            staging = tmp_path / f"out/_partial-checkpoint-{step + 1}"
            wait_until(lambda: staging.exists() or progress(tmp_path, 0)[-1][1] > step)  # noqa: B023
            time.sleep(chance.uniform(0, 0.05))
            chance.choice(ranks).kill()
        hold.unlink()
    with forked(tmp_path, STAGE3, resume=True, async_save=async_save) as ranks:
        assert exit_codes(ranks, TIMEOUT_S) == [0, 0]
    first_steps = list(dict(reversed(progress(tmp_path, 0))).values())[::-1]
    assert all(first >= step for first, step in zip(first_steps, (0, 2, 4, 6), strict=True))
    assert os.listdir(tmp_path / "out") == ["checkpoint-10"]
    assert_ends_as(tmp_path, unbroken)


def test_sigterm_on_one_rank_saves_at_the_end_of_the_step(tmp_path, unbroken):
    (tmp_path / "hold-1").touch()
    settings = {"enable_jit_checkpoint": True, "save_strategy": "no", "dataloader_num_workers": 1}
    with forked(tmp_path, STAGE3, **settings) as ranks:
        os.killpg(wait_for_step(tmp_path, 1, 1), signal.SIGTERM)  # the loader's worker gets it too
        time.sleep(0.5)
        (tmp_path / "hold-1").unlink()
        assert exit_codes(ranks, TIMEOUT_S) == [0, 0], (tmp_path / "errors").read_text()
    assert os.listdir(tmp_path / "out") == ["checkpoint-2"]
    run_ranks(2, fault_script.train, tmp_path, STAGE3, resume=True, save_strategy="no")
    assert_ends_as(tmp_path, unbroken)


@pytest.mark.wide
def test_a_killed_run_resumes_by_itself_under_torchrun(tmp_path, unbroken):
    # Another run's checkpoint, further on, must not be taken for this one's.
    run_ranks(2, fault_script.train, tmp_path, STAGE3, save_steps=9, max_steps=9, learning_rate=1.0)
    for rank in range(2):
        (tmp_path / f"progress-{rank}").unlink()
    (tmp_path / "hold-5").touch()
    with torchrun(tmp_path, STAGE3, "--max-restarts=1", f"--master-port={free_port()}") as agent:
        victim = wait_for_step(tmp_path, 1, 3)
        time.sleep(random.Random(0).uniform(0, 0.2))
        os.kill(victim, signal.SIGKILL)
        (tmp_path / "hold-5").unlink()
        assert agent.wait(TIMEOUT_S) == 0
    assert next(step for pid, step in progress(tmp_path, 1) if pid != victim) >= 3
    assert_ends_as(tmp_path, unbroken)


@pytest.mark.wide
def test_a_layout_spans_two_machines(tmp_path):
    layout, port = PP2 | STAGE3, free_port()
    (tmp_path / "one").mkdir()
    run_ranks(4, fault_script.train, tmp_path / "one", layout, save_strategy="no")
    with contextlib.ExitStack() as stack:
        options = ["--nnodes=2", f"--master-port={port}"]
        agents = [stack.enter_context(torchrun(tmp_path, layout, *options, f"--node-rank={node}")) for node in (0, 1)]
        assert [agent.wait(TIMEOUT_S) for agent in agents] == [0, 0]
    assert_ends_as(tmp_path, saved_weights(tmp_path / "one/end"))
    assert len(list(tmp_path.glob("out/checkpoint-10/shards/model-*"))) == 4


def test_a_folder_that_is_not_shared_is_noticed_before_the_first_step(tmp_path):
    def train():
        (own := tmp_path / os.environ["RANK"]).mkdir()
        os.chdir(own)
        files.PROPAGATION_SECONDS = 1
        with pytest.raises(ValueError, match=r"Rank 1 doesn't see what rank 0 writes .* that all machines share"):
            fault_script.train(".", STAGE3)
        return progress(own, os.environ["RANK"])

    assert run_ranks(2, train) == [[], []]
