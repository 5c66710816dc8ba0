"""Chooses the checkpoint to resume from, and works out how this run goes on from it."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.refusal import Refusal
from trainer_ext.checkpoints import folders, history, streams
from trainer_ext.checkpoints.manifest import TRAINER_STATE, Manifest, open_checkpoint
from trainer_ext.checkpoints.position import Position, Resumption, TrainingLoader
from trainer_ext.checkpoints.trainer_format import upstream_resumption
from trainer_ext.runtime.logs import logger
from trainer_ext.weights.errors import Damaged, sharing_errors
from trainer_ext.weights.remote import Location, locate
from trainer_ext.weights.storage import SHARDS
from trainer_ext.weights.values import read_json


class _Damage(NamedTuple):
    step: int
    name: str  # of the checkpoint
    cause: str


def choose_checkpoint(
    given: Any,
    run_dir: Location,
    marks: list[str],
    cpu_group: Group,
    owns_folder: bool = True,
    half_loaded: Mapping[Location, str] | None = None,
) -> Location | None:
    """`given` is `resume_from_checkpoint`. The files of the one that is chosen have been checked. Collective.

    `half_loaded` has the checkpoints that turned out damaged as they were loaded, each with the error.
    """
    wants_newest = given is True or given == "auto"
    may_be_restart = given is not False and bool(marks)
    found: Any = [], [], None
    with sharing_errors(cpu_group):
        if cpu_group.rank == 0 and (wants_newest or may_be_restart):
            if owns_folder:
                folders.recover(run_dir)
            found = _candidates(run_dir, None if wants_newest else set(marks))
        named = locate(given) if given and not wants_newest else None
    candidates, damages, of_earlier_run = cpu_group.broadcast_object(found, 0)

    def check(folder: Location) -> None:
        if half_loaded and folder in half_loaded:
            raise Damaged(half_loaded[folder])
        open_checkpoint(folder, cpu_group)

    def pass_over(passed: list[_Damage], outcome: str) -> None:
        with sharing_errors(cpu_group, saving=run_dir):
            if cpu_group.rank == 0:
                logger.warning("\n".join([*(each.cause for each in passed), outcome]))
                for each in passed if owns_folder else ():
                    folders.move_aside(run_dir / each.name)

    for step, name in candidates:
        try:
            check(run_dir / name)
        except Damaged as damage:
            damages.append(_Damage(step, name, str(damage)))
            continue
        pass_over([each for each in damages if each.step > step], f"Resuming from {run_dir / name}.")
        return run_dir / name
    causes = [each.cause for each in damages]
    if of_earlier_run:
        causes.append(
            f"{run_dir / of_earlier_run} is of an earlier run than the last one that started there. To go on from it, "
            "pass its path as resume_from_checkpoint. To start anew, pass False."
        )
    if given is True or (wants_newest and causes) or (half_loaded and not named):
        advice = 'To resume only where there is one, pass resume_from_checkpoint="auto".'
        raise Refusal("\n".join([f"No valid checkpoint found in {run_dir}.", *(causes or [advice])]))
    if candidates:
        pass_over(damages, "The restarted run begins as it first did.")
    if named:
        check(named)
    return named


def read_step(folder: Location) -> int:
    return json.loads((folder / TRAINER_STATE).read_bytes()).get("global_step", 0)


def position_at(step: int, data: dict[str, Any], loader: TrainingLoader, args: Any, steps_per_epoch: int) -> Manifest:
    """For a `global_step` that was edited. The upstream Trainer takes the place in the data from it, and so do we."""
    epoch, num_steps = divmod(step, steps_per_epoch)
    num_batches = num_steps * args.gradient_accumulation_steps * loader.replicas.size
    return {
        "step": step,
        "position": dataclasses.asdict(Position(epoch, num_steps, num_batches * loader.rows_in_batch)),
        "data": data | {"step_shift": 0},
        "unlogged_loss": {"sum": 0.0, "since_step": step},
    }


def describe_data(loader: TrainingLoader, micro_batch_size: int, global_batch_size: int) -> dict[str, Any]:
    """The settings of the loader that a saved position depends on."""
    return {
        "micro_batch_size": getattr(loader, "batch_size", None) or micro_batch_size,
        "global_batch_size": global_batch_size,
        "counts_rows": getattr(loader, "batch_size", None) is not None,
        "num_stream_workers": max(getattr(loader, "num_workers", 0), 1) if loader.is_stream else 1,
    }


def read_resumption(
    folder: Location, manifest: Manifest | None, data: dict[str, Any], loader: TrainingLoader, args: Any
) -> Resumption:
    if manifest is None:
        assert isinstance(folder, Path)  # one behind a URL has been downloaded
        resumed = upstream_resumption(folder, loader, args.gradient_accumulation_steps * loader.replicas.size)
    else:
        resumed = _own_resumption(folder, manifest, data, loader.rng_tracker.topology)
    if args.ignore_data_skip and not resumed.position.is_spent:
        return dataclasses.replace(resumed, position=Position(resumed.position.epoch))
    if manifest is not None:
        _check_place_is_reachable(folder, manifest["data"], data, resumed.position)
    return resumed


def step_shift(
    step: int,
    manifest: Manifest | None,
    data: dict[str, Any],
    loader: TrainingLoader,
    args: Any,
    steps_per_epoch: int,
) -> int:
    """The steps by which earlier global batch sizes put the run ahead of the present one."""
    saved = (manifest or {}).get("data")
    size = data["global_batch_size"]
    position = loader.position()
    if saved is not None and saved["global_batch_size"] == size:
        return saved["step_shift"]
    if args.ignore_data_skip:
        return 0
    shift = 0
    if loader.has_length:
        num_left = math.ceil(loader.num_batches_after(position) / args.gradient_accumulation_steps)
        shift = step + num_left - (position.epoch + 1) * steps_per_epoch
    if (shift or saved is not None) and args.should_save:
        before = "another number of" if saved is None else saved["global_batch_size"]
        logger.warning(
            f"The checkpoint was trained with {before} rows a step, and this run takes {size}. It goes on from "
            f"the same sample: step {step} ended after {position.num_rows} rows of epoch {position.epoch + 1}."
        )
    return shift


def _own_resumption(folder: Location, manifest: Manifest, data: dict[str, Any], topology: Topology) -> Resumption:
    saved = manifest["data"]
    layout = Layout(**manifest["layout"])
    is_same_replicas = layout.num_replicas == topology.batch.size
    if layout == topology.layout:
        rank = topology.rank
    else:
        replica = topology.batch.rank if is_same_replicas else 0
        rank = next(rank for rank in range(layout.world_size) if layout.replica_of(rank) == replica)
    rng_states = read_json(folder / SHARDS / f"random-{rank:05}.json")
    if not is_same_replicas:
        del rng_states["replica"]
        rng_states["epoch"].pop("workers", None)
    replays = is_same_replicas and saved["micro_batch_size"] == data["micro_batch_size"]
    resumed = Resumption(Position(**manifest["position"]), rng_states, replays)
    has_same_batches = all(saved[key] == data[key] for key in ("micro_batch_size", "num_stream_workers"))
    if has_same_batches and f"{SHARDS}/{streams.BOOKMARK}" in manifest["files"]:
        resumed.bookmark = streams.read_bookmark(read_json(folder / SHARDS / streams.BOOKMARK))
    return resumed


def _check_place_is_reachable(
    folder: Location, saved: dict[str, Any], data: dict[str, Any], position: Position
) -> None:
    is_resized = saved["micro_batch_size"] != data["micro_batch_size"]
    has_workers = max(saved["num_stream_workers"], data["num_stream_workers"]) > 1
    if not position.num_rows or position.is_spent:
        return
    if saved["counts_rows"] != data["counts_rows"] or (is_resized and not data["counts_rows"]):
        cause = "A batch sampler of your own makes other batches with another batch size"
    elif has_workers and (is_resized or saved["num_stream_workers"] != data["num_stream_workers"]):
        cause = f"A stream's order depends on the batch size and on its {saved['num_stream_workers']} loader workers"
    else:
        return
    raise Refusal(
        f"The place in the data of {folder} cannot be found again. {cause}. Load the data as before, with "
        f"per_device_train_batch_size={saved['micro_batch_size']}, or start the epoch over with ignore_data_skip=True."
    )


def _candidates(run_dir: Location, marks: set[str] | None) -> tuple[list[tuple[int, str]], list[_Damage], str | None]:
    """The present run's checkpoints and the damaged manifests, each with its step, and an earlier run's newest.

    With `marks`, only those of that launch count.
    """
    saved = history.newest_first(run_dir)
    run = history.present_run(run_dir, saved)
    readable = [each for each in saved if not each.damage]
    if marks is None:
        own = [each for each in readable if each.run == run]
    else:
        own = [
            each for each in readable if marks & set(each.manifest.get("launch", ())) and "position" in each.manifest
        ]
    # Higher steps that were saved earlier were given up, when the run went on from a lower one.
    candidates = [(each.step, each.folder.name) for each in own if each.step <= own[0].step]
    damages = [_Damage(each.step, each.folder.name, each.damage) for each in saved if each.damage]
    earlier = (each.folder.name for each in readable if marks is None and each.run != run)
    return candidates, damages, next(earlier, None)
