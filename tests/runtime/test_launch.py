import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from trainer_ext import launch


def wait_for(condition, limit_s=60):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline, "never happened"
        time.sleep(0.05)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sleeper(folder):
    """A function that notes its process id and stays. It is local, so ranks need not import this file."""

    def stay():
        (folder / f"{os.getpid()}.pid").touch()
        time.sleep(300)

    return stay


def pids(folder):
    return [int(file.stem) for file in folder.glob("*.pid")]


def test_ranks_meet_on_loopback_and_return_in_order():
    class Share:
        def __init__(self, total, addresses):
            self.total, self.addresses = total, addresses

    def add_up(base, *, function):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(base + dist.get_rank())
        dist.all_reduce(total)
        sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        return dist.get_rank(), Share(function(total.item()), listening)

    results = launch(add_up, 10, nproc=2, function=lambda total: 2 * total)

    assert [(rank, share.total) for rank, share in results] == [(0, 42), (1, 42)]
    assert all(isinstance(share, Share) and share.addresses == {"127.0.0.1"} for _, share in results)


@pytest.mark.wide
def test_output_arrives_while_the_rank_runs(tmp_path, monkeypatch):
    class Cell:
        def write(self, text):
            with (tmp_path / "shown").open("a", encoding="utf-8", newline="") as file:
                file.write(text)

        def flush(self):
            pass

    def half_a_bar():
        sys.stderr.write("\r50% █")  # no line end
        for _ in range(1200):
            if (tmp_path / "shown").exists():
                return True
            time.sleep(0.05)

    monkeypatch.setattr(sys, "stderr", Cell())
    assert launch(half_a_bar, nproc=1) == [True]
    assert (tmp_path / "shown").read_bytes().decode() == "\r50% █"


def test_a_failure_brings_its_traceback_and_stops_the_others(tmp_path):
    stay = sleeper(tmp_path)

    def fail_on_rank_one():
        if os.environ["RANK"] == "0":
            stay()
        while not list(tmp_path.glob("*.pid")):
            time.sleep(0.05)
        raise KeyError("the missing key")

    with pytest.raises(RuntimeError, match="Rank 1 failed") as failure:
        launch(fail_on_rank_one, nproc=2)
    assert 'raise KeyError("the missing key")' in str(failure.value)
    assert [is_running(pid) for pid in pids(tmp_path)] == [False]


@pytest.mark.wide
def test_a_killed_rank_is_named():
    with pytest.raises(RuntimeError, match="Rank 1 was killed by SIGKILL"):
        launch(lambda: os.environ["RANK"] == "1" and os.kill(os.getpid(), signal.SIGKILL), nproc=2)


@pytest.mark.wide
def test_an_exit_message_arrives_once_and_plain():
    with pytest.raises(SystemExit, match=r"^no such file$"):
        launch(sys.exit, "no such file", nproc=2)


@pytest.mark.wide
def test_an_interrupt_leaves_no_process_and_the_next_launch_works(tmp_path):
    def interrupt():
        wait_for(lambda: len(pids(tmp_path)) == 2)
        os.kill(os.getpid(), signal.SIGINT)

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        launch(sleeper(tmp_path), nproc=2)

    assert not any(map(is_running, pids(tmp_path)))
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert launch(os.getenv, "RANK", nproc=2) == ["0", "1"]


def test_ranks_end_when_the_launcher_is_killed(tmp_path):
    program = (
        "import os, time, trainer_ext\n"
        "trainer_ext.launch(lambda: (open(f'{os.getpid()}.pid', 'w'), time.sleep(300)), nproc=2)"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, env=environment) as launcher:
        try:
            wait_for(lambda: len(pids(tmp_path)) == 2)
        finally:
            launcher.kill()
    wait_for(lambda: not any(map(is_running, pids(tmp_path))))


def test_bad_calls_are_refused_before_any_rank_starts():
    with pytest.raises(ValueError, match="nproc=0"):
        launch(print, nproc=0)
    with pytest.raises(TypeError, match="Create that object inside the function"):
        launch(print, threading.Lock(), nproc=2)


def test_what_a_script_defines_can_be_pickled_on_a_rank(monkeypatch):
    script = vars(sys.modules["__main__"])
    monkeypatch.setitem(script, "Path", type("Path", (), {"__module__": "__main__"}))  # a name that ranks use too
    cls = script["Path"]

    def save():
        return pickle.dumps(cls())

    assert type(pickle.loads(launch(save, nproc=1)[0])) is cls
