"""Process groups that say "nccl" and run on gloo. They keep NCCL's rules and its streams, and list their calls."""

import collections
import functools
import inspect
import threading

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu import records
from pretend_gpu.deadlocks import Call
from pretend_gpu.memory import block_of, tensors_in, touch
from pretend_gpu.streams import Stream, current_stream

# Of ProcessGroup, under the names of all the versions of torch.
_TRANSFERS = ("send", "recv")
_ALL_TO_ALLS = ("alltoall_base", "all_to_all_single")
_COLLECTIVES = (
    *("allreduce", "broadcast", "allgather", "barrier", *_ALL_TO_ALLS),
    *("_allgather_base", "all_gather_single", "_reduce_scatter_base", "reduce_scatter_single"),
)
_UNSUPPORTED_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class _ThreadState(threading.local):
    """A save may use its own group on another thread."""

    is_batching = False
    is_sending_objects = False


_nccl_groups = set()  # by name
_streams = collections.defaultdict(lambda: Stream(is_nccl=True))  # one for each communicator
_batches = []
_thread = _ThreadState()


def nccl_calls():
    """This rank's, in the batches that `deadlock` takes."""
    return list(_batches)


def install():
    c10d = dist.distributed_c10d
    c10d._new_process_group_helper = _on_gloo(c10d._new_process_group_helper)
    c10d._new_group_with_tag = _inheriting_nccl(c10d._new_group_with_tag)
    dist.get_backend = _telling_nccl(dist.get_backend)
    dist.batch_isend_irecv = _as_one_batch(dist.batch_isend_irecv)
    for name in ("all_gather_object", "broadcast_object_list"):
        setattr(dist, name, _with_objects(getattr(dist, name)))
    for name in (*_TRANSFERS, *_COLLECTIVES):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _checked(name, getattr(dist.ProcessGroup, name)))


def _on_gloo(new_group):
    def new_gloo_group(size, rank, ranks, backend, store, name, *args, **kwargs):
        _nccl_groups.discard(name)  # names start again after `destroy_process_group`
        if "nccl" in backend:
            _nccl_groups.add(name)
            backend = "gloo"
        return new_group(size, rank, ranks, backend, store, name, *args, **kwargs)

    return new_gloo_group


def _inheriting_nccl(new_group):
    """A group that names no backend takes the default group's."""

    def new_group_like_the_default(*args, **kwargs):
        arguments = inspect.signature(new_group).bind(*args, **kwargs).arguments
        return new_group(**arguments | {"backend": arguments.get("backend") or dist.get_backend()})

    return new_group_like_the_default


def _telling_nccl(get_backend):
    def backend_of(group=None):
        backend = get_backend(group)
        return "nccl" if (group or dist.group.WORLD).group_name in _nccl_groups else backend

    return backend_of


def _as_one_batch(batch_isend_irecv):
    def start_batch(operations):
        if dist.get_backend(operations[0].group) == "nccl":
            _batches.append([])
        _thread.is_batching = True
        try:
            return batch_isend_irecv(operations)
        finally:
            _thread.is_batching = False

    return start_batch


def _with_objects(collective):
    """Torch would put the pickles on the device for NCCL. It sees gloo below, and leaves them on the host."""

    @functools.wraps(collective)
    def send_objects(*args, **kwargs):
        _thread.is_sending_objects = True
        try:
            return collective(*args, **kwargs)
        finally:
            _thread.is_sending_objects = False

    return send_objects


def _checked(name, method):
    def call(group, *args, **kwargs):
        is_nccl = group.group_name in _nccl_groups
        tensors = [] if _thread.is_sending_objects else tensors_in(args)
        for tensor in tensors:
            if problem := _problem_with(tensor, is_nccl):
                records.report("NCCL", f"{name} of {problem} at {records.place()}")
        with _disable_current_modes():  # gloo's own copies are no work of the device
            work = method(group, *args, **kwargs)
        if not is_nccl:
            return work
        stream = _streams[_list_call(name, group, args, tensors)]
        stream.wait_stream(current_stream())
        touch(stream, tensors, [] if name == "send" else tensors_in(args[0]) if tensors else [])
        if not tensors:  # a barrier, or pickles that the host goes on to read
            stream.synchronize()
        return _Work(work, stream.record_event())

    return call


def _problem_with(tensor, is_nccl):
    is_on_gpu = block_of(tensor).is_on_gpu
    if not is_nccl:
        return "a device tensor on gloo" if is_on_gpu else None
    if is_on_gpu is False:
        return "a host tensor"
    if not tensor.is_contiguous():
        return "a tensor that is not contiguous"
    return f"a tensor of {tensor.dtype}" if tensor.dtype in _UNSUPPORTED_DTYPES else None


def _list_call(name, group, args, tensors):
    """Returns its communicator."""
    peers = tuple(dist.get_process_group_ranks(group))
    communicator = group.group_name
    if name in _TRANSFERS:
        peers = (peers[args[1]],)
        if not _thread.is_batching:  # a lone transfer uses a communicator of its pair, so it never meets a batched one
            communicator = (group.group_name, *sorted((*peers, dist.get_rank())))
    num_bytes = tensors[0].nbytes if tensors and name not in _ALL_TO_ALLS else None
    if not _thread.is_batching:
        _batches.append([])
    _batches[-1].append(Call(name, communicator, peers, num_bytes, records.place()))
    return communicator


class _Work:
    """As with NCCL, `wait` makes the current stream wait, and not the host."""

    def __init__(self, gloo_work, event):
        self._gloo_work = gloo_work
        self._event = event

    def wait(self, timeout=None):
        with _disable_current_modes():
            self._gloo_work.wait()
        self._event.wait()
        return True
