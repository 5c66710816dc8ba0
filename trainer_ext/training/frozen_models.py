"""Splits reference, teacher and reward models as the trained model is, and gathers their weights around a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.experts import find_experts
from strategies.modules.patches import Patches
from strategies.modules.stack import ModelStructure
from strategies.refusal import Refusal
from strategies.strategy import SplitModel
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.guards.calls import ModelCalls
from trainer_ext.model.guards.refusals import is_split
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.parallelize import parallelize
from trainer_ext.model.planning.plan import ParallelPlan, plan_model
from trainer_ext.runtime.logs import logger
from trainer_ext.training.generation import Generation, Wrapper, gather_kept_layers
from trainer_ext.training.pipeline.all_stages import AllStagesForward


class FrozenModels:
    def __init__(self, topology: Topology, args: Any, watched: Wrapper, on_split: Callable[[SplitModel], None]) -> None:
        self.on_split = on_split
        self.topology = topology
        self.args = args
        self.watched = watched
        self._calls: list[ModelCalls] = []  # of those that no pipeline cuts
        self.cut: list[AllStagesForward] = []

    @property
    def models(self) -> list[nn.Module]:
        """Those that are split."""
        return [calls.parallel.model for calls in self._all_calls]

    @property
    def parallels(self) -> list[ParallelModel]:
        return [calls.parallel for calls in self._all_calls]

    @property
    def _all_calls(self) -> list[ModelCalls]:
        return [*self._calls, *(each.calls for each in self.cut)]

    def split(
        self,
        model: nn.Module,
        trained: nn.Module,
        options: ParallelOptions,
        styles: Mapping[str, str] | None,
        *,
        is_reference: bool,
        is_called_unevenly: bool,
    ) -> bool:
        """Whether `model` is split now. Collective.

        A pipeline cuts only one that `is_reference`, or is of the trained model's class. Another may be fed what the
        trained one returns, with its gradient, and must then be whole on the last stage.
        """
        layout = self.topology.layout
        core = ModelStructure.of(model).core
        if (calls := vars(model).get("_frozen_calls")) is not None:
            if calls.parallel.topology.layout != layout:
                raise Refusal(f"Another trainer split this {type(core).__name__} for its own layout. Load it anew.")
            self._add(calls, vars(model).get("_all_stages"))
            return True
        is_apart = {*map(id, model.parameters())}.isdisjoint(map(id, trained.parameters())) and not is_split(model)
        is_alike = isinstance(ModelStructure.of(trained).core, type(core))
        may_split = layout.splits_model and (
            layout.pipeline == 1 or ((is_reference or is_alike) and not is_called_unevenly)
        )
        if not (may_split and isinstance(core, PreTrainedModel) and is_apart):
            return False
        if is_called_unevenly and options.sharding == "stage3":
            options = dataclasses.replace(options, sharding="stage2")
        if is_called_unevenly or not find_experts(model):
            layout = dataclasses.replace(layout, expert=1)
        plan = self._plan(model, options, layout, styles if is_alike else None)
        if plan is None:
            return False
        model.requires_grad_(False)
        calls = ModelCalls(parallelize(plan, self.args, self.topology))
        patches = calls.parallel.split.patches
        patches.set(model, "_frozen_calls", calls, "a later trainer finds it split")
        all_stages = None
        if layout.pipeline > 1:  # for good: outside the steps, all ranks call it together
            all_stages = AllStagesForward(calls)
            patches.set(model, "_all_stages", all_stages, "a later trainer finds it cut into stages")
            all_stages.stay_active()
        Generation(calls, self.args, self.watched, all_stages)
        self._add(calls, all_stages)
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
        for calls in self._all_calls:
            calls.parallel.release()

    @contextlib.contextmanager
    def released_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.release()

    def _add(self, calls: ModelCalls, all_stages: AllStagesForward | None) -> None:
        self.on_split(calls.parallel.split)
        if all_stages is None:
            if calls not in self._calls:
                self._calls.append(calls)
        elif all_stages not in self.cut:
            self.cut.append(all_stages)

    @contextlib.contextmanager
    def _unguarded_within(self, trained: nn.Module) -> Iterator[None]:
        """The guards would slow its forward down, and break its compiled graphs."""
        pauses = contextlib.ExitStack()

        def pause(*_: Any) -> None:
            for calls in self._calls:  # the innermost guard first
                pauses.enter_context(calls.unguarded())

        base = getattr(getattr(trained, "get_base_model", lambda: trained)(), "base_model", trained)
        with Patches() as patches:
            why = "the frozen models' guards pause"
            patches.keep(base.register_forward_pre_hook(pause), why)
            patches.keep(base.register_forward_hook(lambda *_: pauses.close(), prepend=True, always_call=True), why)
            yield

    def _plan(
        self, model: nn.Module, options: ParallelOptions, layout: Layout, styles: Mapping[str, str] | None
    ) -> ParallelPlan | None:
        """A teacher may be quantized, or have no tensor plan. It then takes as much of the layout as it can."""
        name = type(model).__name__
        options = dataclasses.replace(options, sequence_parallel=False, tensor_parallel_split_forward=False)
        options = dataclasses.replace(options, skip_padding=None, share_prefixes=None)  # which would refuse
        if sum(options.pipeline_layers or ()) != len(ModelStructure.of(model).layers):
            options = dataclasses.replace(options, pipeline_layers=None)
        with contextlib.suppress(Refusal):
            return plan_model(model, options, layout, styles, args=self.args)
        if layout.tensor * layout.context > 1 and layout.sharding * layout.pipeline > 1:
            with contextlib.suppress(Refusal):
                plan = plan_model(model, options, dataclasses.replace(layout, tensor=1, context=1), args=self.args)
                logger.warning(f"This layout cannot split the layers of the frozen {name}, so they stay whole.")
                return plan
        logger.warning(f"This layout cannot split the frozen {name}, so every rank holds all of it.")
        return None
