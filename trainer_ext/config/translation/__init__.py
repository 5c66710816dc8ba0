"""Turns the configurations of DeepSpeed, FSDP and accelerate into our arguments. None of those engines runs."""

from collections.abc import Mapping
from typing import Any

from strategies.refusal import refuse
from trainer_ext.config.translation.deepspeed import read_deepspeed
from trainer_ext.config.translation.fsdp import read_fsdp
from trainer_ext.config.translation.launcher import read_launcher
from trainer_ext.config.translation.parallelism import read_parallelism
from trainer_ext.config.translation.tables import Translation

TRANSLATED_FIELDS = ("deepspeed", "fsdp", "fsdp_config", "parallelism_config")


def translate(given: Mapping[str, Any], arguments_class: Any, world_size: int) -> tuple[dict[str, Any], list[str]]:
    """The changes to make to the fields in `given`, and the lines that tell the user. Raises one error for all faults.

    The changes also empty the other engines' fields, so that transformers never starts those.
    """
    translation = Translation(given, arguments_class, world_size)
    if given.get("deepspeed") and given.get("fsdp"):
        translation.problems.append("deepspeed and fsdp are both set, and each chooses the sharding. Keep one.")
    if given.get("deepspeed"):
        read_deepspeed(translation, given["deepspeed"])
    if given.get("fsdp") or given.get("fsdp_config"):
        read_fsdp(translation, given.get("fsdp"), given.get("fsdp_config"))
    if given.get("parallelism_config"):
        read_parallelism(translation, given["parallelism_config"])
    read_launcher(translation)
    translation.finish()
    refuse(translation.problems)
    return translation.settings | dict.fromkeys(TRANSLATED_FIELDS), translation.lines()
