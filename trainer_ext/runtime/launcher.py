"""Run a function on local ranks, from a notebook or a script.

Torch elastic starts each rank as a fresh interpreter, since a fork of a process that has used torch can
hang. The call goes out, and results and errors come back, as files in a scratch folder.
"""

import codecs
import contextlib
import linecache
import logging
import marshal
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

import cloudpickle
from torch.distributed import TCPStore
from torch.distributed.elastic import multiprocessing as elastic

from strategies import registry

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_GRACE_SECONDS = 5


class RankFailure(RuntimeError):
    """The first failure among the ranks, with its traceback in the message."""


def launch(function: Callable[..., T], /, *args: Any, nproc: int, **kwargs: Any) -> list[T]:
    """Call `function(*args, **kwargs)` on `nproc` local ranks, and return their results in rank order.

    Each rank is a fresh interpreter, so a notebook may have used torch already, and a script needs no `__main__` guard.
    Ranks get torchrun's environment and every registered plug-in, and talk over loopback. They share out the cores,
    unless `OMP_NUM_THREADS` is set. Their output appears as it is written.

    When a rank fails, the rest are stopped and a `RuntimeError` carries its traceback. An interrupt stops all ranks,
    and so does the end of the calling process.

    Args:
        function: It travels by cloudpickle with the globals that it uses, so it may be defined in a notebook cell.
            `AutoParallelArguments` joins the process group; without those, call `init_process_group()` in it.
        *args: For `function`.
        nproc: The number of ranks. Each needs a GPU of its own, or `use_cpu=True` in the arguments.
        **kwargs: For `function`.
    """
    if not isinstance(nproc, int) or nproc < 1:
        raise ValueError(f"nproc={nproc!r} is not a number of ranks. Pass a whole number from 1 up.")
    with tempfile.TemporaryDirectory(prefix="trainer-ext-") as scratch:
        folder = Path(scratch)
        _write_call(folder, function, args, kwargs)
        exit_codes = _run_ranks(folder, nproc)
        _raise_first_failure(folder, exit_codes)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(nproc)]


def _write_call(folder: Path, function: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
    # Cells exist only in linecache, as entries without a file time. Tracebacks need their text.
    cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
    try:
        with (folder / "call").open("wb") as file:
            pickler = _CallPickler(file)
            pickler.dump((cells, registry.snapshot(), function, args, kwargs))
            pickler.dump(dict(pickler.definitions))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"launch cannot send the function, an argument or a plug-in to the ranks: {error}. "
            "Create that object inside the function."
        ) from error


class _CallPickler(cloudpickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.definitions: dict[str, Any] = {}  # the classes and functions of the script or the cells that it has sent

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            name = value.__qualname__
            self.definitions |= {name: value} if getattr(sys.modules["__main__"], name, None) is value else {}
        if isinstance(value, types.CodeType):  # cloudpickle would drop the file name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _run_ranks(folder: Path, nproc: int) -> dict[int, int | None]:
    """Exit codes when the last rank ended or the first one failed. No rank outlives this call."""
    store = _loopback_store()
    command = ("-P", "-u", "-m", "trainer_ext.runtime.rank_main", str(folder), str(os.getpid()))
    output = _Output(folder, nproc)
    ranks = elastic.SubprocessContext(
        name="trainer-ext",
        entrypoint=sys.executable,
        args=dict.fromkeys(range(nproc), command),
        envs={rank: _environment(rank, nproc, store.port) for rank in range(nproc)},
        logs_specs=output,
    )
    with _elastic_contained():
        try:
            ranks.start()
            while True:
                codes = {rank: handler.proc.poll() for rank, handler in ranks.subprocess_handlers.items()}
                if None not in codes.values() or _failed_ranks(folder, codes):
                    return codes
                output.relay()
                time.sleep(0.05)
        except elastic.SignalException as stop:
            if stop.sigval == signal.SIGTERM:  # a scheduler's notice: leave time for a last checkpoint
                ranks.close()
            raise
        finally:
            ranks.close(timeout=_GRACE_SECONDS)
            output.relay()


def _loopback_store() -> TCPStore:
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _environment(rank: int, nproc: int, port: int) -> dict[str, str]:
    num_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    interface = "lo" if sys.platform == "linux" else "lo0"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, num_cores // nproc)),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


@contextlib.contextmanager
def _elastic_contained() -> Iterator[None]:
    """Mute elastic's own account of a failure, and give back the signals that it takes over for good."""
    logger = logging.getLogger(elastic.api.__name__)
    was_disabled = logger.disabled
    logger.disabled = True
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        try:
            yield
        finally:
            logger.disabled = was_disabled
            for number, handler in handlers.items():
                if signal.getsignal(number) is not handler:
                    signal.signal(number, handler)
    except elastic.SignalException as stop:
        if stop.sigval != signal.SIGINT:
            signal.raise_signal(stop.sigval)
        raise KeyboardInterrupt from None


class _Output(elastic.LogsSpecs):
    """Ranks share a terminal as it is. A notebook's streams have no descriptor, so they are fed from files.

    Elastic's own tee works by whole lines, which would hold a progress bar back.
    """

    def __init__(self, folder: Path, nproc: int) -> None:
        super().__init__()
        self._folder = folder
        self._tails: list[_Tail] = []
        self._destinations = elastic.LogsDest(
            stdouts={rank: self._path(f"{rank}.out", sys.stdout, sys.__stdout__) for rank in range(nproc)},
            stderrs={rank: self._path(f"{rank}.err", sys.stderr, sys.__stderr__) for rank in range(nproc)},
        )

    def _path(self, name: str, stream: TextIO, original: TextIO | None) -> str:
        if stream is original:
            return ""
        self._tails.append(_Tail(self._folder / name, stream))
        return str(self._folder / name)

    def reify(self, envs: dict[int, dict[str, str]]) -> elastic.LogsDest:
        return self._destinations

    @property
    def root_log_dir(self) -> str:
        return str(self._folder)

    def relay(self) -> None:
        for tail in self._tails:
            tail.relay()


class _Tail:
    def __init__(self, path: Path, stream: TextIO) -> None:
        path.touch()
        self._path = path
        self._stream = stream
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def relay(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            written = file.read()
        if written:
            self._offset += len(written)
            self._stream.write(self._decoder.decode(written))
            self._stream.flush()


def _failed_ranks(folder: Path, exit_codes: dict[int, int | None]) -> list[int]:
    ended = [rank for rank, code in exit_codes.items() if code is not None]
    return [rank for rank in ended if not (folder / f"{rank}.result").exists()]


def _raise_first_failure(folder: Path, exit_codes: dict[int, int | None]) -> None:
    # A rank that vanished is the cause; the errors of the others say only that they lost a peer.
    for rank in _failed_ranks(folder, exit_codes):
        code = exit_codes[rank] or 0
        if (folder / f"{rank}.error").exists():
            continue
        if code >= 0:
            raise RankFailure(f"Rank {rank} exited with status {code} before it returned.")
        hint = " That is usually the system running out of memory." if code == -signal.SIGKILL else ""
        raise RankFailure(f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}")
    if errors := [pickle.loads(file.read_bytes()) for file in folder.glob("*.error")]:
        _, rank, cause = min(errors)
        raise cause if isinstance(cause, SystemExit) else RankFailure(f"Rank {rank} failed.\n\n{cause}")
