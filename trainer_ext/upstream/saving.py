"""The overrides of `Trainer`'s methods that save and load. Each hands its work to a hook of our subclasses.

Ours take the place of upstream's own, at the bottom of the chain of `super()` calls. So a trainer that is mixed in,
as in `class Mine(AutoParallelTrainer, GRPOTrainer)`, has its overrides run around ours, as a subclass has.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import Trainer

from strategies.modules.patches import Patches

_LOADERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")
_WITH_SPLIT_STATE = (
    *("_save_checkpoint", "_save_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model"),
)


@contextlib.contextmanager
def _in_upstream(name: str, method: Callable[..., Any]) -> Iterator[None]:
    before = getattr(Trainer, name)
    setattr(Trainer, name, method)
    try:
        yield
    finally:
        setattr(Trainer, name, before)


def _beneath_mixins(ours: Callable[..., None]) -> Any:
    """Python puts a mixin between this class and `Trainer`. So for one call, ours stands in `Trainer` itself."""
    name = ours.__name__

    @functools.wraps(ours)
    def through_mixins(self: Any, *args: Any, **kwargs: Any) -> Any:
        upstream = getattr(Trainer, name)

        def at_bottom(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            with _in_upstream(name, upstream):
                return (ours if trainer is self else upstream)(trainer, *args, **kwargs)

        with _in_upstream(name, at_bottom):
            return getattr(super(SavingAdapter, self), name)(*args, **kwargs)

    return through_mixins


class SavingAdapter(Trainer):
    # The hooks. Where one takes a function, that is upstream's own method.
    _write_checkpoint: Callable[[Any], None]  # takes the trial of a hyperparameter search
    _write_training_state: Callable[[str, Callable[[], None]], None]
    _write_full_model: Callable[[str | None, Callable[[], None], bool], None]  # and whether a user asked for it
    _read_weights: Callable[[str, Callable[[], None]], None]
    _read_best_weights: Callable[[Callable[[str], None]], None]
    _read_optimizer: Callable[[str], None]
    # These take the whole chain of overrides, and then its arguments.
    _around_checkpoint: Callable[..., Any]
    _around_save_model: Callable[..., Any]
    _around_pickling: Callable[..., Any]  # of the arguments

    # Overrides.

    @_beneath_mixins
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write what `from_pretrained` loads, to a folder or a URL. Where the model is split, call it on all ranks."""
        save_upstream = functools.partial(Trainer.save_model, self, output_dir, _internal_call)
        self._write_full_model(output_dir, save_upstream, not _internal_call)

    @_beneath_mixins
    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._write_checkpoint(trial)

    @_beneath_mixins
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._write_training_state(output_dir, lambda: Trainer._save_optimizer_and_scheduler(self, output_dir))

    @_beneath_mixins
    def _save_scaler(self, output_dir: str) -> None:
        self._write_training_state(output_dir, lambda: Trainer._save_scaler(self, output_dir))

    @_beneath_mixins
    def _save_rng_state(self, output_dir: str) -> None:
        self._write_training_state(output_dir, lambda: Trainer._save_rng_state(self, output_dir))

    @_beneath_mixins
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        load_upstream = functools.partial(Trainer._load_from_checkpoint, self, resume_from_checkpoint, model)
        self._read_weights(resume_from_checkpoint, load_upstream)

    @_beneath_mixins
    def _load_best_model(self) -> None:
        self._read_best_weights(functools.partial(Trainer._load_from_checkpoint, self))

    @_beneath_mixins
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._read_optimizer(checkpoint)

    # Private methods and attributes that our subclasses need. Each is looked up anew, since a user may override it.

    def _wrap_saving(self, patches: Patches) -> None:
        """On the instance, so that the hooks run around a subclass's overrides too."""
        pickling = ("_save", "_push_from_checkpoint", "save_model", "_save_checkpoint")
        for name, wrapper, why in (
            ("_save_checkpoint", self._around_checkpoint, "what an override adds belongs to the checkpoint"),
            ("save_model", self._around_save_model, "an override gets a folder in place of a URL"),
            *((name, self._around_pickling, "no secret is saved") for name in pickling),
        ):
            if method := getattr(self, name, None):
                patches.set(self, name, functools.wraps(method)(functools.partial(wrapper, method)), why)

    def _run_dir(self, trial: Any) -> str:
        return self._get_output_dir(trial)

    def _save_model_for_checkpoint(self, folder: str) -> None:
        self.save_model(folder, _internal_call=True)

    def _save_training_state(self, folder: str) -> None:
        self._save_optimizer_and_scheduler(folder)
        self._save_scaler(folder)
        self._save_rng_state(folder)

    def _write_model_files(self, folder: str, state_dict: Any) -> None:
        """`save_pretrained` of the model and the tokenizer, and the arguments."""
        self._save(folder, state_dict)

    def _push_checkpoint(self, folder: str) -> None:
        self._push_from_checkpoint(folder)

    def _undo_start_of_training(self) -> None:
        """After `train` has failed as it loaded a checkpoint. A second call would add a second hook."""
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()

    @property
    def _adds_to_checkpoints(self) -> bool:
        return bool(self._overrides_of("_save_checkpoint"))

    @property
    def _reads_from_checkpoints(self) -> bool:
        return any(self._overrides_of(name) or name in vars(self) for name in _LOADERS)

    def _overrides_that_need_whole_state(self) -> list[str]:
        """Those that never name the method that they override, and so move the weights or the optimizer themselves.

        A class that writes its own weights in `_save` may load them too, since both get the whole model.
        """
        return [
            f"{cls.__name__}.{name}"
            for name in _WITH_SPLIT_STATE
            for cls in self._overrides_of(name)
            if not (name == "_load_from_checkpoint" and "_save" in vars(cls))
            if (code := getattr(inspect.unwrap(vars(cls)[name]), "__code__", None)) and name not in code.co_names
            if {"state_dict", "load_state_dict", "_save_optimizer_and_scheduler"} & set(code.co_names)
        ]

    def _overrides_of(self, name: str) -> list[type]:
        return [cls for cls in type(self).__mro__ if name in vars(cls) and cls not in (SavingAdapter, Trainer)]
