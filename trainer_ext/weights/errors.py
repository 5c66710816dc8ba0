"""Turns an I/O error on one rank into the same error on all ranks, so that none waits for another."""

import contextlib
from collections.abc import Iterator

from strategies.mesh.collectives import Group
from strategies.refusal import Refusal


class SaveFailed(OSError):
    """Nothing that was on disk before has been touched."""


class Damaged(Refusal):
    """A file of a checkpoint is missing, cut short or changed."""


@contextlib.contextmanager
def sharing_errors(cpu_group: Group, saving: object = None) -> Iterator[None]:
    """All ranks get through the block, or all raise the lowest rank's error. The block must not be collective.

    `saving` is the folder that the block writes, if any.
    """
    own: Exception | None = None
    try:
        yield
    except Exception as error:
        own = error
    if not cpu_group.any([own is not None])[0]:
        return
    rank = cpu_group.all_gather_object(own is not None).index(True)
    kind = Damaged if isinstance(own, Damaged) else Refusal if isinstance(own, Refusal) else None
    kind, cause = cpu_group.broadcast_object((kind, str(own) if kind else f"{type(own).__name__}: {own}"), rank)
    if kind:
        raise kind(cause) from None
    if saving is not None:
        raise SaveFailed(f"Rank {rank} could not write {saving}. {cause}. What was saved before is untouched.") from own
    raise RuntimeError(f"Rank {rank} failed with {cause}") from own
