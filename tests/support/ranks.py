"""Run a function on real ranks, forked from a server that has done the slow imports once."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parents[2]
_CHOSEN_DEVICE = os.environ.get("TEST_DEVICE", "cpu")  # by `pytest --device`: "cpu", "cuda" or "pretend"
DEVICE = "cpu" if _CHOSEN_DEVICE == "cpu" else "cuda"  # what torch calls it
GPU = "cuda" if _CHOSEN_DEVICE == "cuda" else "pretend"  # for `run_ranks`, where a test needs one of either kind

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _use_device(device, rank, world_size):
    """Before the task is unpickled, since that imports the modules which read `DEVICE`."""
    import torch

    global DEVICE
    DEVICE = "cpu" if device == "cpu" else "cuda"
    if device == "cpu":
        return
    if device == "pretend":
        import pretend_gpu

        pretend_gpu.install()
    torch.backends.cudnn.allow_tf32 = False
    if world_size > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them for different machines.
        os.environ.update(LOCAL_RANK="0", NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


@contextlib.contextmanager
def _on_pretend_gpu(file):
    """Leaves what it saw in `file`. For `make test-gpu-lines`, it also notes which lines ran."""
    import pretend_gpu

    measuring = None
    if folder := os.environ.get("PRETEND_COVERAGE"):
        import coverage

        packages = [f"{ROOT}/{name}/*" for name in ("strategies", "trainer_ext", "recipes")]
        measuring = coverage.Coverage(f"{folder}/lines", data_suffix=True, include=packages)
        measuring.set_option("run:disable_warnings", ["no-data-collected"])
        measuring.start()
    yield
    if measuring:
        measuring.stop()
        measuring.save()
    file.write_bytes(pickle.dumps((pretend_gpu.findings(), pretend_gpu.nccl_calls())))


def _rank_main(task, rank, world_size, port, folder, device):
    import torch
    from torch.utils._pytree import tree_map_only

    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a fresh interpreter
    if hasattr(os, "SCHED_BATCH"):
        # With more ranks than cores, gloo's I/O thread would preempt a thread that holds its lock, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if world_size > 1:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(world_size),
            LOCAL_WORLD_SIZE=str(world_size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
        )
    try:
        _use_device(device, rank, world_size)
        function, args, kwargs = pickle.loads(task)
        with _on_pretend_gpu(folder / f"{rank}.seen") if device == "pretend" else contextlib.nullcontext():
            result = tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*args, **kwargs))
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    (folder / f"{rank}.result").write_bytes(cloudpickle.dumps(result))
    # Not a barrier: NCCL aborts a rank that is still in one when its peer exits.
    while len(list(folder.glob("*.result"))) < world_size:
        time.sleep(0.01)
    os._exit(0)


def use_native_collectives():
    """On this rank, from now on: the backend's own all-gather and reduce-scatter, as on every GPU."""
    from strategies.mesh import collectives, process_groups

    process_groups.GlooGroup = collectives.Group


def _assert_nothing_found(folder, world_size):
    from pretend_gpu import deadlock

    seen = [pickle.loads((folder / f"{rank}.seen").read_bytes()) for rank in range(world_size)]
    found = sorted({finding for findings, _ in seen for finding in findings})
    found += [f"deadlock: rank {rank} is stuck at {at}" for rank, at in deadlock([calls for _, calls in seen]).items()]
    assert not found, "The pretend GPU found:\n" + "\n".join(found)


def run_ranks(world_size, function, *args, limit_s=180, device=_CHOSEN_DEVICE, **kwargs):
    """Each rank's result, in a list. Ranks get torchrun's environment and no process group.

    With `device="pretend"` they have the pretend GPU, and whatever it finds fails the test.
    """
    task, port = cloudpickle.dumps((function, args, kwargs)), free_port()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ranks = [
            _context.Process(target=_rank_main, args=(task, rank, world_size, port, folder, device))
            for rank in range(world_size)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + limit_s
            while any(process.exitcode != 0 for process in ranks):
                if any(process.exitcode for process in ranks):
                    errors = sorted(folder.glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
                    cause = errors[0].read_text() if errors else [process.exitcode for process in ranks]
                    raise AssertionError(f"A rank failed: {cause}")
                assert time.monotonic() < deadline, f"The ranks hung for {limit_s} s"
                time.sleep(0.02)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()
        if device == "pretend":
            _assert_nothing_found(folder, world_size)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world_size)]
