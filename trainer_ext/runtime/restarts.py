"""What a rank can know of torchrun's restarts: whether it is part of one, and whether machines may come and go."""

import contextlib
import functools
import itertools
import os
import re
import zlib
from pathlib import Path

import psutil

from strategies.mesh.collectives import Group
from trainer_ext.runtime.logs import logger

_train_calls = itertools.count()
_AGENT_MARK = "trainer-ext-agent-"


def launch_marks(cpu_group: Group) -> list[str]:
    """Ids that this call of `train` keeps through restarts, as machines come and go. Collective.

    Each torchrun agent makes one scratch folder for all its attempts, and any one agent may outlive the others. So each
    notes there all those that it has trained with.
    """
    call = next(_train_calls)
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # SCRATCH/attempt_N/LOCAL_RANK/error.json
    scratch = error_file.parents[2] if len(error_file.parents) > 2 else None
    known = set()
    if scratch:
        known = {_id_of(scratch), *(mark.name.removeprefix(_AGENT_MARK) for mark in scratch.glob(f"{_AGENT_MARK}*"))}
        # One attempt may run several scripts in turn, and the second is no restart of the first.
        with contextlib.suppress(OSError), error_file.with_name("trainer-ext-calls").open("ab") as calls:
            call = calls.tell()
            calls.write(b".")
    elif error_file.name:  # with --log-dir /dev/null, an agent has no folder
        agent = psutil.Process(os.getppid())
        known = {_id_of((agent.pid, agent.create_time()))}
    agents = set().union(*cpu_group.all_gather_object(known))
    for agent_id in agents - known:
        with contextlib.suppress(OSError):
            if scratch:
                (scratch / f"{_AGENT_MARK}{agent_id}").touch()
    return sorted(f"{agent_id}-{call}" for agent_id in agents)


def may_gain_machines() -> bool:
    """Whether torchrun was given a range, as in `--nnodes 1:4`. It tells its ranks nothing of that."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    words = ["--nnodes", os.environ.get("PET_NNODES", "1")]
    with contextlib.suppress(psutil.Error):
        words += psutil.Process(os.getppid()).cmdline()
    return any(least != most for least, most in re.findall(r"--nnodes[= ](\d+):(\d+)", " ".join(words)))


@functools.cache
def warn_if_machines_cannot_join() -> None:
    """An agent that comes late waits for the shared store's address, which only the first rendezvous publishes."""
    shares_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if shares_store and os.environ.get("RANK") == "0" and may_gain_machines():
        logger.warning(
            "A machine that joins this run later may make torchrun itself time out. To prevent that, start every "
            "torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in its environment."
        )


def _id_of(agent: object) -> str:
    return f"{zlib.crc32(str(agent).encode()):08x}"
