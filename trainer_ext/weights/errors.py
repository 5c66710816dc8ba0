"""A failure with files on one rank becomes the same error on all of them."""

import contextlib
from collections.abc import Iterator

from strategies.collectives import Group
from strategies.refusal import Refusal


class SaveFailed(OSError):
    """Nothing that was on disk before has been touched."""


class Damaged(Refusal):
    """A file of a checkpoint is missing or cut short."""


@contextlib.contextmanager
def together(cpu_group: Group, saving: object = None) -> Iterator[None]:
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
    reports = cpu_group.all_gather_object(
        own and (isinstance(own, Refusal) and str(own), f"{type(own).__name__}: {own}")
    )
    rank, (refusal, cause) = next((rank, report) for rank, report in enumerate(reports) if report)
    if refusal:
        raise Refusal(refusal) from None
    if saving is not None:
        raise save_failed(saving, rank, cause) from own
    raise RuntimeError(f"Rank {rank} failed with {cause}") from own


def save_failed(folder: object, rank: int, cause: str) -> SaveFailed:
    return SaveFailed(f"Rank {rank} could not write {folder}. {cause}. What was saved before is untouched.")
