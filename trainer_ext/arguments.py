"""`TrainingArguments` with a layout."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from strategies.mesh.layout import Layout
from strategies.refusal import Refusal
from trainer_ext.config.global_batch import fit_accumulation
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.other_names import AnswersOtherNames
from trainer_ext.config.translation import translate
from trainer_ext.config.unsupported import refused_fields
from trainer_ext.runtime.credentials import without_credentials
from trainer_ext.runtime.process_group import (
    has_accelerator,
    joining,
    launched_world_size,
    num_ranks,
    shared_gpu_problems,
)
from trainer_ext.upstream.activation_checkpointing import ArgumentsWithBothNames
from trainer_ext.upstream.trl_rules import TESTED_TRAINERS


@dataclasses.dataclass
class AutoParallelArguments(ParallelOptions, AnswersOtherNames, ArgumentsWithBothNames):
    """Every field of `TrainingArguments`, and those of a layout.

    Degrees left at -1 are filled in from the world size. `per_device_train_batch_size` is one micro-batch
    of one replica, and `gradient_accumulation_steps` is also a pipeline's count of micro-batches.

    `world_size` counts replicas, since batch sizes are multiplied by it, and `dataset_rank` is this rank's replica.
    `process_index` is the rank, so that what `process_index == 0` guards happens once.
    """

    amp_master_weights: bool = dataclasses.field(
        default=False, metadata={"help": "Under bf16 or fp16, train weights that were loaded in 16 bits in fp32."}
    )
    decay_all_parameters: bool = dataclasses.field(
        default=False, metadata={"help": "Apply weight_decay to biases and norms too."}
    )
    logarithmic_warmup: bool = dataclasses.field(
        default=False, metadata={"help": "Raise the learning rate with the logarithm of the step during warm-up."}
    )

    def __post_init__(self) -> None:
        # Ahead of the base class, which joins the process group: a mistake then costs no rendezvous.
        world_size = launched_world_size()
        changes, self.translation_lines = translate(vars(self), type(self), world_size)
        vars(self).update(changes)
        problems = refused_fields(self, world_size) + shared_gpu_problems(self) + fit_accumulation(self, world_size)
        self.resolve(world_size, self.gradient_accumulation_steps, problems)
        self.use_cpu = self.use_cpu or not has_accelerator(world_size)
        if self.recompute:  # a kind of checkpointing, which the loop would replace by its own
            self.activation_checkpointing = self.gradient_checkpointing = False
        is_left_to_planner = self.activation_checkpointing is None and self.gradient_checkpointing is None
        with joining(self):
            super().__post_init__()
        if (
            self.auto_parallel and is_left_to_planner
        ):  # the base class reads None as False, and the planner must tell them apart
            self.activation_checkpointing = self.gradient_checkpointing = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Keep the fields and defaults of another `TrainingArguments` subclass that is mixed in.

        Left to itself, `dataclass` would put back the upstream defaults that this class inherits.
        """
        super().__init_subclass__(**kwargs)
        if "__repr__" not in vars(cls):  # `dataclass` would add one that shows hub_token
            cls.__repr__ = AutoParallelArguments.__repr__  # type: ignore[method-assign]
        others = [base for base in cls.__mro__[1:] if base not in AutoParallelArguments.__mro__]
        if len(cls.__bases__) == 1:
            return
        annotations = dict(inspect.get_annotations(cls))
        for base in others:
            inherited = vars(base).get("__dataclass_fields__", {})
            for name in inspect.get_annotations(base):
                if name in inherited and name not in annotations and name not in vars(cls):
                    annotations[name] = inherited[name].type
                    setattr(cls, name, copy.copy(inherited[name]))
        cls.__annotations__ = annotations
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, dataclasses.Field)}
        dataclasses.dataclass(cls)
        for name, value in declared.items():  # for the user's own @dataclass, which may follow
            if value.default is dataclasses.MISSING:
                setattr(cls, name, value)

    def __str__(self) -> str:
        shown = copy.copy(self)
        vars(shown).update(without_credentials(vars(self)))
        return super(AutoParallelArguments, shown).__str__()

    def __repr__(self) -> str:
        return str(self)

    def get_process_log_level(self) -> int:
        """`Trainer` asks this as it is built. One that isn't ours would ignore the layout, and say nothing."""
        trainer = _foreign_trainer(inspect.currentframe())
        if trainer and num_ranks(self) > 1 and self.may_split_model:
            raise Refusal(
                f"{trainer.__name__} would ignore the layout in these arguments, and every rank would hold the whole "
                f"model. {_instead_of(trainer)}"
            )
        return super().get_process_log_level()

    def to_dict(self) -> dict[str, Any]:
        """TRL's `SFTTrainer` makes its own configuration from this, and would fail on our fields."""
        trainer = _foreign_trainer(inspect.currentframe())
        if trainer and trainer.__module__.startswith("trl."):
            raise Refusal(f"TRL's {trainer.__name__} takes no AutoParallelArguments. {_instead_of(trainer)}")
        return without_credentials(super().to_dict())

    @property
    def may_split_model(self) -> bool:
        """Whether a rank may hold less than the whole model."""
        return self.auto_parallel or self._layout.splits_model

    @property
    def data_parallel_degree(self) -> int:
        """The world size over the sharding, context, tensor and pipeline degrees."""
        return self._layout.data

    @property
    def dataset_world_size(self) -> int:
        """How many replicas the data is split over."""
        return self._layout.num_replicas

    @property
    def dataset_rank(self) -> int:
        """This rank's replica. The ranks that hold one model between them share it."""
        return self._layout.replica_of(self.process_index)

    @property
    def world_size(self) -> int:
        """The number of replicas. Until the planner has chosen a layout, every rank counts as one."""
        return num_ranks(self) if self.auto_parallel else max(self.dataset_world_size, 1)

    @contextlib.contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The base class would let all ranks of a single replica in at once."""
        state = self.distributed_state
        with state.local_main_process_first() if local else state.main_process_first():
            yield

    @property
    def _layout(self) -> Layout:
        return self.layout_for(num_ranks(self))


@functools.cache
def with_layout(config_class: type) -> type:
    """One of TRL's configurations with our fields. Pickles find it in `trainer_ext.trl`."""
    body = {"__module__": "trainer_ext.trl", "__doc__": config_class.__doc__}
    return type(config_class.__name__, (AutoParallelArguments, config_class), body)


def as_config(args: Any, config_class: type) -> Any:
    """`AutoParallelArguments` as one of TRL's configurations, with its defaults for the rest. Others stay."""
    if not isinstance(args, AutoParallelArguments) or isinstance(args, config_class):
        return args
    return with_layout(config_class)(**args.to_dict() | {"hub_token": args.hub_token})  # which `to_dict` hides


def _foreign_trainer(frame: FrameType | None) -> type | None:
    """The class of the trainer whose constructor called `frame`, if it isn't one of ours."""
    caller = frame.f_back if frame else None
    trainer = type(caller.f_locals.get("self") if caller and caller.f_code.co_name == "__init__" else None)
    homes = {cls.__module__ for cls in trainer.__mro__}
    return trainer if "transformers.trainer" in homes and "trainer_ext.trainer" not in homes else None


def _instead_of(trainer: type) -> str:
    name = trainer.__name__
    if trainer.__module__.startswith("trl.") and name in TESTED_TRAINERS:
        return f"Change its import to `from trainer_ext.trl import {name}`."
    mixed = f"`class MyTrainer(AutoParallelTrainer, {name}): ...`"
    return f"Use {'AutoParallelTrainer' if name == 'Trainer' else mixed} in its place."
