"""Ranks that answer when asked and sleep in between, so that several jobs can take turns on a machine."""

import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Self

import torch

from benchmarks.device import local_device

ANSWER_LIMIT_S = 600


class BenchmarkError(Exception):
    """A measurement failed or cannot be trusted. The other rows still run."""


def _context() -> Any:
    # CUDA does not survive a fork, so the server must not start it by asking for it.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if not torch.cuda.is_available():
        os.environ["DS_ACCELERATOR"] = "cpu"
    context = multiprocessing.get_context("forkserver")
    # Imports would cost each rank seconds and count as its memory. A missing module is passed over.
    context.set_forkserver_preload(["benchmarks.layouts", "trainer_ext.trainer", "deepspeed"])
    return context


def _rank_main(task: Callable[[Connection], None], parent: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # stdout is for the tables
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        torch.set_num_threads(1)
        # Where every core computes, gloo's socket thread would preempt the thread that holds its lock, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if torch.cuda.is_available():
            torch.cuda.set_device(local_device())
        parent.recv()
        task(parent)
    except EOFError:
        pass  # the parent is gone
    except Exception:
        parent.send(BenchmarkError(traceback.format_exc()))


def _torchrun_environments(num_ranks: int) -> list[dict[str, str]]:
    if num_ranks == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(num_ranks),
        "LOCAL_WORLD_SIZE": str(num_ranks),
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(num_ranks)]


def _visible_gpus(num_ranks: int) -> dict[str, str]:
    """One for each rank. A lone Trainer that saw more would spread over them with DataParallel."""
    if not torch.cuda.is_available():
        return {}
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(num_ranks)))
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus.split(",")[:num_ranks])}


class Ranks:
    """Runs `task(parent)` on ranks of one thread, with torchrun's environment and no process group.

    The first `ask` starts the task. It answers with `parent.send` and awaits its turn with `parent.recv`.
    """

    def __init__(self, num_ranks: int, task: Callable[[Connection], None]) -> None:
        if torch.cuda.is_available() and num_ranks > (num_gpus := torch.cuda.device_count()):
            raise BenchmarkError(f"{num_ranks} ranks need a GPU each, and there are {num_gpus}.")
        context = _context()
        self._scratch = tempfile.TemporaryDirectory()
        self._connections: list[Connection] = []
        self._processes = []
        for environment in _torchrun_environments(num_ranks):
            ours, theirs = context.Pipe()
            environment |= _visible_gpus(num_ranks) | {"BENCHMARK_SCRATCH": self._scratch.name}
            process = context.Process(target=_rank_main, args=(task, theirs, environment))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def ask(self, request: str | None = None) -> list[Any]:
        """Gives the ranks one turn, and returns each one's answer."""
        answers: dict[Any, Any] = {}
        try:
            for connection in self._connections:
                connection.send(request)
            while waiting := [connection for connection in self._connections if connection not in answers]:
                ready: list[Any] = wait(waiting, ANSWER_LIMIT_S)
                if not ready:
                    raise BenchmarkError(f"The ranks hung for {ANSWER_LIMIT_S} s.")
                answers[ready[0]] = answer = ready[0].recv()
                if isinstance(answer, BenchmarkError):
                    raise answer
        except (EOFError, ConnectionError):
            codes = [process.exitcode for process in self._processes]
            raise BenchmarkError(f"A rank died. The exit codes so far are {codes}.") from None
        return [answers[connection] for connection in self._connections]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
