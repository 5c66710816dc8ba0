"""The program of one rank under `launch`: read the call, make it, and leave a result or an error."""

import linecache
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
from pathlib import Path
from typing import Any

import cloudpickle

from strategies import registry


def main(folder: Path, launcher_pid: int) -> None:
    rank = int(os.environ["RANK"])
    threading.Thread(target=_end_with_launcher, args=(launcher_pid,), daemon=True).start()
    try:
        _publish(folder / f"{rank}.result", _call(folder))
    except BaseException as error:
        cause = error if isinstance(error, SystemExit) else _traceback_below_this_file(error)
        _publish(folder / f"{rank}.error", (time.time_ns(), rank, cause))
        os._exit(1)  # an orderly exit could wait for peers that are stuck in a collective
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()


def _call(folder: Path) -> Any:
    with (folder / "call").open("rb") as file:
        unpickler = pickle.Unpickler(file)
        cells, plug_ins, function, args, kwargs = unpickler.load()
        # Plain pickle, which saves the training arguments, finds a class by its name in its module.
        sys.modules["__rank_main__"] = sys.modules["__main__"]
        sys.modules["__main__"] = types.ModuleType("__main__")
        vars(sys.modules["__main__"]).update(unpickler.load())
    linecache.cache.update(cells)
    registry.inherit(plug_ins)
    try:
        return function(*args, **kwargs)
    except SystemExit as stop:
        if stop.code:
            raise
        return None


def _publish(path: Path, value: Any) -> None:
    """The file appears whole or not at all, whenever this rank is stopped."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(cloudpickle.dumps(value))
    partial.rename(path)


def _traceback_below_this_file(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _end_with_launcher(launcher_pid: int) -> None:
    """A killed launcher, such as a restarted kernel, cannot stop its ranks. Each leads its own group."""
    while os.getppid() == launcher_pid:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
