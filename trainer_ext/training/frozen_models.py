"""Reference, teacher and reward models: split as the trained model is, and made ready around each step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from strategies.ops.linear import drop_local_layers
from strategies.refusal import Refusal
from strategies.stack import ModelStructure
from strategies.topology import Topology
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.calls import ModelCalls
from trainer_ext.model.parallelize import parallelize
from trainer_ext.model.patches import is_split
from trainer_ext.model.plan import ParallelPlan, plan_model
from trainer_ext.runtime.logs import logger
from trainer_ext.training.generation import Generation, Wrapper, gather_kept_layers


class FrozenModels:
    def __init__(self, topology: Topology, args: Any, watched: Wrapper) -> None:
        self.topology, self.args, self.watched = topology, args, watched
        self._calls: list[ModelCalls] = []

    def split(
        self, model: nn.Module, trained: nn.Module, options: ParallelOptions, styles: Mapping[str, str] | None
    ) -> bool:
        """Whether `model` is split now. A pipeline doesn't cut it, since a loss calls it on one stage. Collective."""
        layout, core = self.topology.layout, ModelStructure.of(model).core
        if (calls := vars(model).get("_frozen_calls")) is not None:
            if calls.parallel.topology.layout != layout:
                raise Refusal(f"Another trainer split this {type(core).__name__} for its own layout. Load it anew.")
            self._calls += [calls] * (calls not in self._calls)
            return True
        is_apart = {*map(id, model.parameters())}.isdisjoint(map(id, trained.parameters())) and not is_split(model)
        if not (layout.splits_model and layout.pipeline == 1 and isinstance(core, PreTrainedModel) and is_apart):
            return False
        drop_local_layers(model)
        plan = self._plan(model, options, styles if isinstance(ModelStructure.of(trained).core, type(core)) else None)
        if plan is None:
            return False
        model.requires_grad_(False)
        vars(model)["_frozen_calls"] = calls = ModelCalls(parallelize(plan, self.args, self.topology))
        Generation(calls, self.args, self.watched)
        self._calls.append(calls)
        return True

    def run(self, trained: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inside, the models may be called, and their heads read. What that gathers stays until `release`."""

        def gathering(calls: ModelCalls, inner: Callable[[], Any]) -> Any:
            gather_kept_layers(calls.parallel)
            return inner()

        call: Callable[[], Any] = functools.partial(function, *args, **kwargs)
        is_guarded = bool(self._calls) and self.topology.tensor.size > 1  # a slice looks like a whole weight
        for calls in self._calls:
            inner = functools.partial(gathering, calls, call)
            call = functools.partial(calls.run, calls.parallel.chunks[0], inner, is_guarded=is_guarded)
        with self._unguarded_within(trained) if is_guarded else contextlib.nullcontext():
            return call()

    def release(self) -> None:
        for calls in self._calls:
            calls.parallel.release()

    @contextlib.contextmanager
    def released_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.release()

    @contextlib.contextmanager
    def _unguarded_within(self, trained: nn.Module) -> Iterator[None]:
        """The guards would slow its forward down, and break its compiled graphs."""
        pauses = contextlib.ExitStack()

        def pause(*_: Any) -> None:
            for calls in self._calls:  # the innermost guard first
                pauses.enter_context(calls.unguarded())

        base = getattr(getattr(trained, "get_base_model", lambda: trained)(), "base_model", trained)
        with (
            base.register_forward_pre_hook(pause),
            base.register_forward_hook(lambda *_: pauses.close(), prepend=True, always_call=True),
        ):
            yield

    def _plan(
        self, model: nn.Module, options: ParallelOptions, styles: Mapping[str, str] | None
    ) -> ParallelPlan | None:
        """A teacher may be quantized, or have no tensor plan. It then takes as much of the layout as it can."""
        layout, name = self.topology.layout, type(model).__name__
        options = dataclasses.replace(options, sequence_parallel=False, tensor_parallel_split_forward=False)
        with contextlib.suppress(Refusal):
            return plan_model(model, options, layout, styles, args=self.args)
        if layout.tensor * layout.context > 1 and layout.sharding > 1:
            with contextlib.suppress(Refusal):
                plan = plan_model(model, options, dataclasses.replace(layout, tensor=1, context=1), args=self.args)
                logger.warning(f"This layout cannot split the layers of the frozen {name}, so it is only sharded.")
                return plan
        logger.warning(f"This layout cannot split the frozen {name}, so every rank holds all of it.")
        return None
