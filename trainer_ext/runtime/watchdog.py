"""Ends all ranks soon after one fails, and has only the first cause shown.

Ranks pass a barrier at the start and at the end of each collective method. Between the two, an exception or a death
anywhere is everyone's. Gloo notices a dead peer by itself, but NCCL would wait for its time limit.
A rank that stops sending its heartbeat counts as frozen.

Ranks also *meet* here before a collective that a user's code starts. Whoever waits at a barrier or a meeting gives up
after the timeout if no rank is still working, since nobody can come then.
"""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal
from trainer_ext.runtime import watchdog_server
from trainer_ext.runtime.callers import users_line
from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.watchdog_server import BEATS_IN_TIMEOUT, MISSED_BEATS, WAITING

GRACE_SECONDS = 8  # for the other ranks to raise by themselves, as all do on bad input
_POLL_PAUSE = 0.2
_DAY = 86_400
_COMMUNICATION = ("torch.distributed", "strategies.mesh.collectives")
_CAUSED_BY = "_trainer_ext_echo_of"  # on an exception that only follows from another rank's failure


class RankFault(NamedTuple):
    rank: int
    call: int | None  # its number; None where the process is gone, which breaks every call
    cause: str | None
    time: float
    is_frozen: bool = False

    def __str__(self) -> str:
        if self.is_frozen and self.cause:
            return f"Rank {self.rank} is frozen {self.cause}. If it is only slow there, raise ddp_timeout."
        if self.is_frozen:
            return f"Rank {self.rank} is frozen: it gave no sign of life for most of ddp_timeout. Check its machine."
        if self.cause is None:
            return (
                f"Rank {self.rank} died without a Python error. It was killed, perhaps for memory, lost its machine, "
                "or was aborted by NCCL after a timeout or a GPU error, which its own output then shows."
            )
        return f"Rank {self.rank} raised {self.cause}"


class Watchdog:
    """Building one is collective. `timeout` is how many seconds a rank waits for the others to join a call."""

    def __init__(
        self, cpu_group: Group, timeout: float, ddp_timeout: float, is_in_step: Callable[[], bool] = lambda: False
    ) -> None:
        self.timeout = timeout
        beat_seconds = min(ddp_timeout / BEATS_IN_TIMEOUT, _DAY)
        connection = watchdog_server.connect(cpu_group, beat_seconds) if cpu_group.size > 1 else None
        self._client = _Client(connection, cpu_group, timeout, beat_seconds, is_in_step) if connection else None
        if self._client:
            weakref.finalize(self, self._client.close).atexit = False
            _show_first_cause_only()
        elif cpu_group.size > 1 and cpu_group.rank == 0:
            logger.warning("Not all ranks can reach rank 0 by TCP, so after a failure some may wait for ddp_timeout.")

    def collective(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """`method`, which all ranks must call."""

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            assert self._client is not None
            with self._client.call(method.__name__):
                return method(*args, **kwargs)

        return watched if self._client else method

    def meet(self, action: str, ranks: Sequence[int] | None = None, advice: str = "") -> None:
        """Returns once `ranks`, or all, are here with the same `action`, such as "calls the model"."""
        if self._client and (ranks is None or len(ranks) > 1):
            self._client.meet(action, ranks, advice)

    def are_all_stuck(self) -> bool:
        """For a rank that has waited long. Whether all others wait too."""
        return self._client is not None and self._client.are_all_stuck()


class _Client:
    """One rank's end of the connection to the watchdog's server."""

    def __init__(
        self, connection: Connection, group: Group, timeout: float, beat_seconds: float, is_in_step: Callable[[], bool]
    ) -> None:
        self.connection = connection
        self.rank = group.rank
        self.size = group.size
        self.timeout = timeout
        self.is_in_step = is_in_step
        self.pid = os.getpid()
        self.beat_seconds = beat_seconds
        self.caller = threading.get_ident()  # the thread that is in a call
        self.changed = threading.Condition()
        self.failures: list[RankFault] = []
        self.absent: list[int] | None = None  # the answer to a barrier
        self.all_stuck: bool | None = None  # the answer to a poll
        self.is_polling = False
        self.open_calls: list[int] = []
        self.waits_since: float | None = None  # at a barrier
        self.num_calls = 0
        threading.Thread(target=self._listen, name="trainer-ext-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def call(self, name: str) -> Iterator[None]:
        self._barrier(name, ends=None)
        self.num_calls += 1
        self.open_calls.append(number := self.num_calls)
        self.caller = threading.get_ident()
        try:
            yield
            self._barrier(name, ends=number)
        except BaseException as error:
            watchdog_server.send(self.connection, failed=number, cause=f"{type(error).__name__}: {error}"[:2000])
            with self.changed:
                first = self.changed.wait_for(self._first_failure, timeout=2)
            setattr(error, _CAUSED_BY, first if first and first.rank != self.rank else None)
            raise
        finally:
            self.open_calls.pop()

    def close(self) -> None:
        if os.getpid() == self.pid:  # a forked loader worker shares the socket
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as same:
                same.shutdown(socket.SHUT_RDWR)

    def meet(self, action: str, ranks: Sequence[int] | None, advice: str = "") -> None:
        def has_gone(failure: RankFault) -> bool:
            return failure.call is None and (failure.rank == 0 or ranks is None or failure.rank in ranks)

        def failure() -> RankFault | None:  # outside a call, a rank that this doesn't need may have finished
            return self._first_failure() if self.open_calls else next(filter(has_gone, self.failures), None)

        # Between calls, rank 0 has the chores. So it may be late, and when it is alone the script is wrong.
        is_patient = self.rank != 0 or bool(self.open_calls)
        absent = self._wait(failure, is_patient, meets=action, among=list(ranks or range(self.size)))
        fault = failure()
        if absent == [] or (absent is None and fault and not self.open_calls and ranks and fault.rank not in ranks):
            return
        if absent is None and self.open_calls:
            raise RuntimeError(str(fault))
        missing = f"rank {fault.rank} has exited" if absent is None and fault else f"ranks {absent} didn't in time"
        raise Refusal(
            f"At {users_line()}, rank {self.rank} {action}, and {missing}. Each rank does a part of that, so take it "
            f"out of any `if rank == 0`, and only print or write there. {advice}If ranks are only slow to get there, "
            "raise absent_rank_timeout."
        )

    def are_all_stuck(self) -> bool:
        """Asked twice, since a rank that works passes through collectives too."""
        self.is_polling = True
        try:
            return self._poll(after=0) and self._poll(after=_POLL_PAUSE)
        finally:
            self.is_polling = False

    def _poll(self, after: float) -> bool:
        with self.changed:
            self.changed.wait(after)
            self.all_stuck = None
            watchdog_server.send(self.connection, polls=not self.is_in_step())
            self.changed.wait_for(lambda: self.all_stuck is not None, self.timeout)
            return bool(self.all_stuck)

    def _wait(self, failure: Callable[[], RankFault | None], is_patient: bool, **message: Any) -> list[int] | None:
        """The absent ranks, or None after a failure."""
        with self.changed:
            self.absent = None
            watchdog_server.send(self.connection, **message)
            self.waits_since = time.monotonic()
            timeout = None if message.get("ends") else self.timeout
            while not self.changed.wait_for(lambda: self.absent is not None or failure(), timeout):
                if not is_patient or self.are_all_stuck():
                    watchdog_server.send(self.connection, gives_up=True)
            self.waits_since = None
            return self.absent

    def _barrier(self, name: str, ends: int | None) -> None:
        absent = self._wait(self._first_failure, self.rank != 0, barrier=name, ends=ends)
        failure = self._first_failure()
        if absent == []:
            return
        if absent is None and (self.open_calls or (failure and failure.is_frozen)):
            raise RuntimeError(str(failure))
        missing = f"rank {failure.rank} has exited" if absent is None and failure else f"ranks {absent} didn't in time"
        raise Refusal(
            f"All ranks must call {name}, since each does a part of the work. Rank {self.rank} did, at "
            f"{users_line()}, and {missing}. Take the call out of any `if rank == 0`. If ranks are only slow to get "
            "there, raise absent_rank_timeout."
        )

    def _first_failure(self) -> RankFault | None:
        return next((each for each in self.failures if each.call is None or each.call in self.open_calls), None)

    def _listen(self) -> None:
        num_missed = 0
        next_beat = time.monotonic()
        while True:
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self.beat_seconds
                place, progress = self._whereabouts()
                num_missed = num_missed + 1 if place else 0
                watchdog_server.send(self.connection, place=place, progress=progress)
                if num_missed == MISSED_BEATS + 1:
                    self._note(RankFault(0, None, None, time.monotonic(), is_frozen=True))
            if not wait([self.connection], next_beat - time.monotonic()):
                continue
            if (message := watchdog_server.receive(self.connection)) is None:
                return self._note(RankFault(0, None, None, time.monotonic()))
            num_missed = 0
            if "absent" in message:
                with self.changed:
                    self.absent = message["absent"]
                    self.changed.notify_all()
            elif "asks" in message:
                watchdog_server.send(self.connection, is_stuck=self._is_stuck(message["asks"]))
            elif "all_stuck" in message:
                with self.changed:
                    self.all_stuck = message["all_stuck"]
                    self.changed.notify_all()
            elif "failed" in message:
                rank = message["rank"]
                call = message["failed"]
                cause = message.get("cause")
                self._note(RankFault(rank, call, cause, time.monotonic(), "is_frozen" in message))

    def _is_stuck(self, step_counts: bool) -> bool:
        """A wait for the GPU looks like work. But a step cannot end without a rank that waits outside it."""
        frame = sys._current_frames().get(self.caller)
        is_communicating = frame is not None and frame.f_globals.get("__name__", "").startswith(_COMMUNICATION)
        return bool(self.waits_since or self.is_polling or is_communicating or (step_counts and self.is_in_step()))

    def _whereabouts(self) -> tuple[str | None, float]:
        """What the thread that is in a call does now, and a number that tells one of its waits from the next."""
        if since := self.waits_since:  # between calls, rank 0 may take as long as it likes
            return WAITING, since if self.open_calls else time.monotonic()
        if not self.open_calls or not (frame := sys._current_frames().get(self.caller)):
            return None, 0
        if not frame.f_globals.get("__name__", "").startswith(_COMMUNICATION):
            return f"in {frame.f_code.co_name}, at {frame.f_code.co_filename}:{frame.f_lineno}", 0
        has_clock = hasattr(time, "pthread_getcpuclockid")
        return WAITING, time.clock_gettime(time.pthread_getcpuclockid(self.caller)) if has_clock else time.monotonic()

    def _note(self, failure: RankFault) -> None:
        with self.changed:
            self.failures.append(failure)
            self.changed.notify_all()
            if self._first_failure() is failure and self.open_calls:
                grace = min(self.beat_seconds / 2, 1) if failure.is_frozen else GRACE_SECONDS  # to pass on the news
                timer = threading.Timer(grace, self._end_if_stuck, [failure, self.open_calls[-1]])
                timer.daemon = True
                timer.start()

    def _end_if_stuck(self, failure: RankFault, call: int) -> None:
        if failure.is_frozen or (call if failure.call is None else failure.call) in self.open_calls:
            has_exited = any(each.rank == failure.rank and each.call is None for each in self.failures)
            _leave(failure, self.rank, is_shown=failure.call is not None and has_exited)


def _leave(failure: RankFault, rank: int, is_shown: bool) -> None:
    """A rank that raised and exited has shown its traceback. For any other, one neighbour speaks."""
    is_far_witness = failure.is_frozen and rank > 1 and os.environ.get("LOCAL_RANK") == "0"  # a whole machine may be
    if not is_shown and (rank == int(failure.rank == 0) or is_far_witness):
        logger.error(failure)
    elif is_shown and os.environ.get("LOCAL_RANK") == "0":
        logger.error(f"Stopping, because rank {failure.rank} raised an error. Its output has the cause.")
    sys.stderr.flush()
    os._exit(1)


def _show_first_cause_only() -> None:
    """Chains to the hook that was there. Only an exception that left a collective method is treated otherwise."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        if failure := getattr(error, _CAUSED_BY, None):
            # Were this rank to exit first, the launcher would blame it, and stop the other before it can speak.
            time.sleep(max(failure.time + GRACE_SECONDS / 2 - time.monotonic(), 0))
            _leave(failure, int(os.environ.get("RANK", 0)), is_shown=failure.call is not None)
        previous(kind, error, traceback)
        if hasattr(error, _CAUSED_BY) and not sys.flags.interactive:
            signal.alarm(2 * GRACE_SECONDS)  # an orderly exit can wait for ever on a collective

    sys.excepthook = hook
