"""The rank's side of a run: measures each optimizer step, reports it, and waits for the next turn."""

import gc
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from benchmarks import device
from benchmarks.census import Census, ModelState

MAKE_ROOM = "make room"  # on the GPU, for another run's turn


@dataclass(frozen=True)
class Step:
    loss: float
    grad_norm: float
    seconds: float
    peak_bytes: int  # above what the process held before it built the model
    resting_bytes: int  # likewise, once the step is over
    sent_bytes: int
    model_state: ModelState
    counts: dict[str, int]


class Meter:
    """A training loop calls `begin` when it is set up, and `end_step` after each optimizer step."""

    def __init__(self, parent: Connection, take_census: bool = False) -> None:
        self._parent = parent
        self._take_census = take_census
        self._census: Census | None = None
        self._baseline = device.current_memory()

    def rebase(self, tensor_bytes: int) -> None:
        """From now on, leave out all that the process holds at this moment beyond `tensor_bytes`."""
        self._baseline = device.current_memory() - tensor_bytes
        self._start_step()

    def begin(self) -> None:
        # Every rank built the full model. What it has since dropped is not the cost of training.
        gc.collect()
        device.release_free_memory()
        self._start_step()

    def end_step(self, loss: float, grad_norm: float) -> None:
        device.synchronize()
        seconds = time.perf_counter() - self._started
        if torch.get_num_threads() != 1:
            raise RuntimeError(f"A rank ran on {torch.get_num_threads()} threads, and each is allowed one.")
        step = Step(
            loss=loss,
            grad_norm=grad_norm,
            seconds=seconds,
            peak_bytes=device.peak_memory() - self._baseline,
            resting_bytes=device.current_memory() - self._baseline,
            sent_bytes=device.bytes_sent() - self._sent,
            model_state=self._census.largest if self._census else ModelState(),
            counts=self.take_counts(),
        )
        if self._take_census and not self._census:
            self._census = Census()
        self._parent.send(step)
        while self._parent.recv() == MAKE_ROOM:
            torch.cuda.empty_cache()
            self._parent.send(None)
        self._start_step()

    def take_counts(self) -> dict[str, int]:
        return {}

    def _start_step(self) -> None:
        device.synchronize()
        device.reset_peak_memory()
        self._sent = device.bytes_sent()
        self._started = time.perf_counter()
