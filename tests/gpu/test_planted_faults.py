"""Each check of the pretend GPU finds a planted fault, and passes the same code once it is mended."""

import copy

import pretend_gpu
import pytest
import torch
import torch.distributed as dist
from parity import ADAMW, PP2, STAGE3, family
from pretend_gpu import Call, deadlock
from ranks import GPU, run_ranks

from strategies.mesh.collectives import Group
from strategies.offload.link import Transfer


def assert_found(finding, function, num_ranks=1):
    """`function` takes whether to be faulty."""
    run_ranks(num_ranks, function, False, device="pretend")
    with pytest.raises(AssertionError, match=f"The pretend GPU found:(?s:.*)\n{finding}"):
        run_ranks(num_ranks, function, True, device="pretend")


def ones(*shape, **settings):
    return torch.ones(*shape, device="cuda", **settings)


MIXING = {
    "add": lambda other: ones(3) + other,
    "cat": lambda other: torch.cat([ones(3), other]),
    "add_": lambda other: other[0].add_(ones(())),
    "index": lambda other: other[ones(1, dtype=torch.int64)],
    "_foreach_add_": lambda other: torch._foreach_add_([ones(3)], [other]),
}


@pytest.mark.parametrize("name", MIXING)
def test_mixed_devices(name):
    def mix(is_faulty):
        MIXING[name](torch.ones(3) if is_faulty else ones(3))

    assert_found(f"mixed devices: {name} at test_planted_faults.py", mix)


def test_numpy_of_a_device_tensor():
    assert_found("mixed devices: numpy", lambda is_faulty: (ones(3) if is_faulty else ones(3).cpu()).numpy())


def test_a_fused_optimizer_with_a_transposed_gradient():
    def step(is_faulty):
        weight = ones(3, 3, requires_grad=True)
        weight.grad = ones(3, 3).T if is_faulty else ones(3, 3)
        torch.optim.AdamW([weight], fused=True).step()

    assert_found("fused: _fused_adamw_", step)


def test_a_stream_that_reads_too_early():
    def read(is_faulty):
        values = ones(4)
        side = torch.cuda.Stream()
        if not is_faulty:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.sum()
        torch.cuda.synchronize()

    assert_found("race: test_planted_faults.py:.* does not wait for the main stream", read)


def test_two_streams_that_write_the_same_bytes():
    def write(is_faulty):
        values = torch.empty(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            values[:2].zero_()
        values[1 if is_faulty else 2 :].zero_()
        torch.cuda.synchronize()

    assert_found("race", write)


def test_a_host_that_reads_a_copy_too_early():
    def read(is_faulty):
        on_host = ones(4).to("cpu", non_blocking=True)
        if not is_faulty:
            torch.cuda.current_stream().record_event().synchronize()
        on_host.tolist()

    assert_found("race", read)


@pytest.mark.parametrize("cure", ["wait", "record_stream"])
def test_memory_that_is_handed_on_while_another_stream_reads_it(cure):
    def free(is_faulty):
        values = ones(4)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            values.sum()
        if not is_faulty and cure == "wait":
            torch.cuda.current_stream().wait_stream(side)
        elif not is_faulty:
            values.record_stream(side)
        del values
        ones(4)

    assert_found("early free", free)


def test_a_result_that_is_read_before_its_collective_is_waited_for():
    def read(is_faulty):
        dist.init_process_group("nccl")
        values = ones(4)
        work = dist.all_reduce(values, async_op=True)
        if not is_faulty:
            work.wait()
        values.sum()

    assert_found("race", read, num_ranks=2)


BAD_TENSORS = {
    "a host tensor": lambda: torch.ones(4),
    "a tensor that is not contiguous": lambda: ones(8)[::2],
}


@pytest.mark.parametrize("problem", BAD_TENSORS)
def test_a_tensor_that_nccl_refuses(problem):
    def broadcast(is_faulty):
        dist.init_process_group("nccl")
        dist.broadcast(BAD_TENSORS[problem]() if is_faulty else ones(4), 0)

    assert_found(f"NCCL: broadcast of {problem}", broadcast, num_ranks=2)


def test_a_dtype_that_nccl_lacks():
    def transfer(is_faulty):
        dist.init_process_group("nccl")
        values = ones(4, dtype=torch.int16 if is_faulty else torch.int32)
        dist.recv(values, 0) if dist.get_rank() else dist.send(values, 1)

    assert_found("NCCL: send of a tensor of torch.int16", transfer, num_ranks=2)


def test_a_device_tensor_on_gloo():
    def reduce(is_faulty):
        dist.init_process_group("nccl")
        dist.all_reduce(ones(4), group=dist.new_group(backend="gloo" if is_faulty else "nccl"))

    assert_found("NCCL: allreduce of a device tensor on gloo", reduce, num_ranks=2)


def test_two_ranks_that_both_send_first():
    """Gloo lets these finish, and so does NCCL as long as a tensor fits its buffer."""

    def swap(is_faulty):
        dist.init_process_group("nccl")
        peer = 1 - dist.get_rank()
        operations = [dist.P2POp(each, ones(4), peer) for each in (dist.isend, dist.irecv)]
        works = [each.op(each.tensor, peer) for each in operations] if is_faulty else dist.batch_isend_irecv(operations)
        for work in works:
            work.wait()

    assert_found("deadlock: rank 0 is stuck at .*send", swap, num_ranks=2)


def test_two_groups_that_ranks_take_in_different_orders():
    def reduce(is_faulty):
        dist.init_process_group("nccl")
        groups = [dist.new_group(), dist.new_group()]
        if is_faulty and dist.get_rank():
            groups.reverse()
        for work in [dist.all_reduce(ones(4), group=group, async_op=True) for group in groups]:
            work.wait()

    assert_found("deadlock: rank 1 is stuck at .*allreduce", reduce, num_ranks=2)


def test_a_batched_send_that_meets_a_lone_receive():
    def transfer(is_faulty):
        dist.init_process_group("nccl")
        if dist.get_rank():
            dist.recv(ones(4), 0)
        elif is_faulty:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(4), 1)])[0].wait()
        else:
            dist.send(ones(4), 1)

    assert_found("deadlock", transfer, num_ranks=2)


def test_ends_that_disagree_on_the_size_or_are_missing():
    send = Call("send", "world", (1,), 16)
    assert not deadlock([[[send]], [[Call("recv", "world", (0,), 16)]]])
    assert deadlock([[[send]], [[Call("recv", "world", (0,), 32)]]]).keys() == {0, 1}
    assert deadlock([[[send]], []]) == {0: [send]}


WAITING = {
    "item": lambda: ones(1).item(),
    "a condition": lambda: bool(ones(1)),
    "tolist": lambda: ones(2).tolist(),
    "nonzero": lambda: ones(2).nonzero(),
    "a mask": lambda: ones(2)[ones(2) > 0],
    "indices on the host": lambda: ones(2)[[0, 1]],
    "to the host": lambda: ones(2).cpu(),
    "to the device": lambda: torch.zeros(()).to("cuda"),
    "a blocking copy": lambda: ones(2).copy_(torch.ones(2)),
    "a list": lambda: torch.tensor([1, 2], device="cuda"),
    "repeats": lambda: ones(2).repeat_interleave(ones(2, dtype=torch.int64)),
}
NOT_WAITING = {
    "arithmetic": lambda: ones(2) * torch.tensor(2.0) + 1,
    "a pinned copy": lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True),
    "indices on the device": lambda: ones(2)[ones(2, dtype=torch.int64)],
    "a deep copy": lambda: copy.deepcopy(ones(2)),
    "the host's own values": lambda: torch.ones(2).sum().item(),
}


@pytest.mark.parity
def test_what_makes_the_host_wait():
    """On a real GPU too, where torch itself says so."""

    def waiting():
        torch.cuda.set_sync_debug_mode("error")
        found = set()
        for name, function in (WAITING | NOT_WAITING).items():
            try:
                function()
            except RuntimeError as error:
                assert "synchronizing" in str(error)
                found.add(name)
        return found

    assert run_ranks(1, waiting, device=GPU) == [set(WAITING)]


def test_a_wait_is_counted_for_its_function():
    def needless():
        return ones(2).sum().item()

    def waits():
        needless()
        return pretend_gpu.waits()

    assert run_ranks(1, waits, device="pretend") == [{f"test_planted_faults.py:{needless.__qualname__}": 1}]


def drop_the_waits_for_transfers():
    Transfer.wait = lambda self: None


def send_flags_from_the_device():
    Group.any = lambda self, flags: self.all_reduce(torch.tensor(flags, device="cuda").int()).wait().bool().tolist()


def send_before_receiving():
    def swap(self, tensor, peer):
        transfers = [self.send(tensor, peer), self.recv(torch.empty_like(tensor), peer)]
        return [each.wait() for each in transfers][1]

    Group.swap = swap


@pytest.mark.parametrize(
    ("plant", "layout", "finding"),
    [
        (drop_the_waits_for_transfers, {"offload": "optimizer,activations"}, "race: .*strategies/offload/link.py"),
        (send_flags_from_the_device, STAGE3, "NCCL: send of a device tensor on gloo"),
        (send_before_receiving, PP2, "deadlock: .*strategies/mesh/collectives.py"),
    ],
    ids=["race", "gloo", "deadlock"],
)
def test_a_fault_in_the_library_that_no_cpu_run_shows(plant, layout, finding, tmp_path):
    def train():
        plant()
        family("llama", num_hidden_layers=2).but(args=ADAMW | {"max_steps": 1}).trainer(layout, tmp_path).train()

    with pytest.raises(AssertionError, match=f"The pretend GPU found:(?s:.*)\n{finding}"):
        run_ranks(2, train, device="pretend")
