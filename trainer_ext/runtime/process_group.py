"""Joins the process group that the launcher describes, and checks that its ranks fit the machine's devices."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from transformers import TrainingArguments

from strategies.mesh.process_groups import explaining_gloo_failures
from strategies.refusal import refuse
from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.network import choose_gloo_interface
from trainer_ext.runtime.restarts import may_gain_machines, warn_if_machines_cannot_join
from trainer_ext.upstream.processes import forget_device, use_one_gpu


def launched_world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    names = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


def num_ranks(args: TrainingArguments) -> int:
    """`args.world_size` counts replicas."""
    return args.distributed_state.num_processes if args.distributed_state else 1


def has_accelerator(world_size: int) -> bool:
    """Apple's MPS has no collectives, so it serves one process only."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return device is not None and (world_size == 1 or device.type != "mps")


def has_gpu_for_each(num_local_ranks: int) -> bool:
    return torch.cuda.device_count() >= num_local_ranks


def shared_gpu_problems(args: TrainingArguments) -> list[str]:
    """accelerate would put several ranks on one GPU, and NCCL would then fail with "Duplicate GPU detected"."""
    env = os.environ
    num_gpus = torch.cuda.device_count()
    local_rank = env.get("LOCAL_RANK", "0")
    num_local = max(int(env.get("LOCAL_WORLD_SIZE", 1)), int(local_rank) + 1)
    visible = env.get("CUDA_VISIBLE_DEVICES")
    # Some launchers show each rank only a GPU of its own.
    is_pinned = num_gpus == 1 and visible and ("LOCAL_WORLD_SIZE" not in env or local_rank in ("0", visible))
    may_share = args.use_cpu or args.ddp_backend == "gloo" or "NCCL_HOSTID" in env
    if not num_gpus or has_gpu_for_each(num_local) or is_pinned or may_share:
        return []
    return [
        f"{num_local} ranks were started on this machine, which has {num_gpus} GPU{'s' * (num_gpus > 1)}, and NCCL "
        f"needs one for each. Start at most {num_gpus}, or pass use_cpu=True (--use_cpu) to try the layout on the CPU."
    ]


@contextlib.contextmanager
def joining(args: TrainingArguments) -> Iterator[None]:
    """Around the call in which accelerate starts the process group."""
    if launched_world_size() > 1 and not dist.is_initialized():
        choose_gloo_interface()
        _allow_enough_sockets(launched_world_size())
    warn_if_machines_cannot_join()
    with explaining_gloo_failures():
        join_this_attempt(args)
        yield


def join_launched_processes(args: TrainingArguments) -> None:
    """Without a GPU, upstream arguments ignore the launcher, and every process would train its own copy."""
    world_size = launched_world_size()
    if num_ranks(args) != world_size and not has_accelerator(world_size):
        args.use_cpu = True
        args.dataloader_pin_memory = False
        forget_device(args)
        with joining(args):
            _ = args.device
    if num_ranks(args) != world_size:
        raise ValueError(
            f"The environment announces {world_size} processes, and {num_ranks(args)} joined the process group. "
            "Start them with torchrun or accelerate launch, which also set LOCAL_RANK."
        )
    refuse(shared_gpu_problems(args))  # upstream arguments have not asked
    if world_size > 1:
        choose_gloo_interface()
        _allow_enough_sockets(world_size)
    if args.n_gpu > 1:
        logger.warning(f"One process uses one GPU. To use all {args.n_gpu}, start it with torchrun.")
        use_one_gpu(args)


def join_this_attempt(args: TrainingArguments) -> None:
    """Start the process group, ahead of accelerate, if this run may be restarted.

    torchrun keeps one store for all attempts, so a rank that starts early reads the address of its peer's dead
    predecessor. Each attempt therefore gets keys of its own. Restart counts cannot name them: they differ by machine.
    """
    env = os.environ
    may_restart = env.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" or may_gain_machines()
    is_restartable = may_restart and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not is_restartable or dist.is_initialized() or env.get("WORLD_SIZE", "1") == "1":
        return
    timeout = timedelta(seconds=args.ddp_timeout)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    if rank == 0:
        # After an error, NCCL's watchdogs signal each other under this key, beneath every prefix. The last attempt's
        # signal would have this one's dump their records and abort.
        _without_prefixes(store).delete_key("exception_dump")
    attempt = _agree_on_attempt(dist.PrefixStore("trainer-ext", store), rank, world_size, timeout)
    device = None if args.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    backend = args.ddp_backend or dist.get_default_backend_for_device(device or "cpu")
    own_store = dist.PrefixStore(f"attempt-{attempt}", store)
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=world_size, timeout=timeout)


def _allow_enough_sockets(world_size: int) -> None:
    """Each gloo group of the world, and rank 0's watchdog, takes one for each rank. The usual limit is 1,024 files."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + 8 * world_size
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )


def _without_prefixes(store: dist.Store) -> dist.Store:
    return _without_prefixes(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


def _agree_on_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> int:
    """Each rank draws a ticket that was never drawn before, and rank 0 answers every ticket with its own."""
    ticket = store.add("tickets", 1)
    if rank > 0:
        attempt = int(store.get(f"answer-{ticket}"))
        store.add(f"joined-{attempt}", 1)
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    num_answered = 0
    while (num_joined := store.add(f"joined-{ticket}", 0) + 1) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {num_joined} of {world_size} ranks started within ddp_timeout.")
        while num_answered < store.add("tickets", 0):
            num_answered += 1
            store.set(f"answer-{num_answered}", str(ticket))
        time.sleep(0.02)
    return ticket
