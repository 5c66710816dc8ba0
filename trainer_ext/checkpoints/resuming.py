"""Chooses the checkpoint to resume from, and works out how this run goes on from it."""

import dataclasses
import itertools
import math
import os
import zlib
from pathlib import Path
from typing import Any

from strategies.collectives import Group
from strategies.layout import Layout
from strategies.refusal import Refusal
from strategies.topology import Topology
from trainer_ext.checkpoints import folders
from trainer_ext.checkpoints.position import Position, Resumption, TrainingLoader
from trainer_ext.checkpoints.upstream import upstream_resumption
from trainer_ext.runtime.logs import logger
from trainer_ext.weights.errors import Damaged, together
from trainer_ext.weights.storage import SHARDS
from trainer_ext.weights.values import read_json

_train_calls = itertools.count()


def launch_marks(cpu_group: Group) -> list[str]:
    """What this call of `train` has in common with its repeats when torchrun restarts it. Collective.

    Each torchrun agent makes one scratch folder for all its attempts. Any one of them may outlive a restart.
    """
    call, error_file = next(_train_calls), os.environ.get("TORCHELASTIC_ERROR_FILE")
    agent = error_file and str(Path(error_file).parent.parent.parent)
    agents = filter(None, cpu_group.all_gather_object(agent))
    return sorted({f"{zlib.crc32(agent.encode()):08x}-{call}" for agent in agents})


def choose_checkpoint(given: Any, output_dir: Path, marks: list[str], cpu_group: Group) -> str | None:
    """`given` is `resume_from_checkpoint`. Collective."""
    chosen = None
    with together(cpu_group):
        if cpu_group.rank == 0 and given is not False:
            chosen = _choose(given, output_dir, set(marks))
    return cpu_group.broadcast_object(chosen and str(chosen), 0)


def open_checkpoint(folder: Path, cpu_group: Group) -> folders.Manifest | None:
    """Check all its files, once for all ranks. Collective."""
    manifest = None
    with together(cpu_group):
        if cpu_group.rank == 0:
            manifest = folders.inspect(folder)
    return cpu_group.broadcast_object(manifest, 0)


def describe_data(loader: TrainingLoader, micro_batch_size: int, global_batch_size: int) -> dict[str, Any]:
    """What decides which rows a position stands for."""
    return {
        "micro_batch_size": getattr(loader, "batch_size", None) or micro_batch_size,
        "global_batch_size": global_batch_size,
        "counts_rows": getattr(loader, "batch_size", None) is not None,
        "num_stream_workers": max(getattr(loader, "num_workers", 0), 1) if loader.is_stream else 1,
    }


def read_resumption(
    folder: Path, manifest: folders.Manifest | None, data: dict[str, Any], loader: TrainingLoader, args: Any
) -> Resumption:
    if manifest is None:
        resumed = upstream_resumption(folder, loader, args.gradient_accumulation_steps * loader.replicas.size)
    else:
        resumed = _own_resumption(folder, manifest, data, loader.rng_tracker.topology)
    if args.ignore_data_skip and not resumed.position.is_spent:
        return dataclasses.replace(resumed, position=Position(resumed.position.epoch))
    if manifest is not None:
        _check_place_is_reachable(folder, manifest["data"], data, resumed.position)
    return resumed


def step_shift(
    folder: Path,
    manifest: folders.Manifest | None,
    data: dict[str, Any],
    loader: TrainingLoader,
    args: Any,
    steps_per_epoch: int,
) -> int:
    """The steps by which earlier global batch sizes put the run ahead of the present one."""
    saved, size, position = (manifest or {}).get("data"), data["global_batch_size"], loader.position()
    if saved is not None and saved["global_batch_size"] == size:
        return saved["step_shift"]
    if args.ignore_data_skip:
        return 0
    step, shift = read_json(folder / folders.TRAINER_STATE)["global_step"], 0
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


def _own_resumption(folder: Path, manifest: folders.Manifest, data: dict[str, Any], topology: Topology) -> Resumption:
    saved, layout = manifest["data"], Layout(**manifest["layout"])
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
    return Resumption(Position(**manifest["position"]), rng_states, replays)


def _check_place_is_reachable(folder: Path, saved: dict[str, Any], data: dict[str, Any], position: Position) -> None:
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


def _choose(given: Any, output_dir: Path, marks: set[str]) -> Path | None:
    wants_newest = given is True or given == "auto"
    may_be_restart = bool(marks) and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    damages = []
    if wants_newest or may_be_restart:
        folders.clear_leftovers(output_dir)
        for folder in folders.newest_first(output_dir):
            try:
                manifest = folders.inspect(folder) or {}
            except Damaged as damage:
                damages.append(str(damage))
                continue
            if wants_newest or (marks & set(manifest.get("launch", ())) and "position" in manifest):
                logger.warning("\n".join([*damages, f"Resuming from {folder}."]))
                return folder
    if given is True or (wants_newest and damages):
        advice = 'To resume only where there is one, pass resume_from_checkpoint="auto".'
        raise Refusal("\n".join([f"No valid checkpoint found in {output_dir}.", *(damages or [advice])]))
    return None if given is None or wants_newest else Path(given)
