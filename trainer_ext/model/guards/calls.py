"""Watches the calls of a split model: readies its weights, and refuses what would come out wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from strategies import compat
from strategies.mesh.collectives import Group
from strategies.mesh.topology import CPU
from strategies.modules.layer_hooks import Party, after_layer, before_layer
from strategies.modules.patches import Patches
from strategies.refusal import PipelineRefusal, Refusal
from strategies.sharding.base import SHARD_AXES
from strategies.strategy import Chunk
from trainer_ext.model.fast_paths.compiling import CompiledForward
from trainer_ext.model.guards.lockstep import LAYER_AXES, Lockstep, refuse_unequal_inputs
from trainer_ext.model.guards.partial_cache import mark_caches
from trainer_ext.model.guards.weight_guard import WeightGuard
from trainer_ext.model.guards.weight_view import WeightView, stepping_aside
from trainer_ext.model.own_code import holders_of_own_code
from trainer_ext.model.parallel_model import ParallelModel


class ModelCalls:
    def __init__(self, parallel: ParallelModel) -> None:
        self.parallel = parallel
        self.layout = parallel.topology.layout
        self.is_managed = False  # the trainer is running the model; otherwise a user called it directly
        self._partial_outputs = parallel.plan.partial_outputs
        self.num_calls = 0  # of the model, since whoever reads this has set it to zero
        self.lockstep = Lockstep.of(parallel.topology)
        policy = parallel.plan.data_parallel.policy
        has_replicas = self.layout.num_replicas > 1
        is_trained = any(placement.tensor.requires_grad for placement in parallel.placements.parameters)
        is_gathered_anew = getattr(policy, "gathers_for_each_use", False) and self.layout.sharding > 1
        self.forward_needs_replicas = is_gathered_anew or self.layout.experts_span_replicas
        self.backward_needs_replicas = (
            has_replicas and is_trained and getattr(policy, "reduces_each_micro_batch", False)
        )
        self._around_call: contextlib.ExitStack | None = None
        self._depth = 0
        self._guard: WeightGuard | None = None
        self._guards: dict[Chunk, WeightGuard] = {}
        self._own_code: set[nn.Module] | None = None  # the modules in which the guard stays on
        self._layer_hooks = Patches()
        self._num_pauses = 0
        self._guards_model_only = False  # the code around the model's call is upstream's
        if not self.layout.splits_model:
            return
        self._tensor_ranks = parallel.topology.along(["tensor"], CPU) if self.layout.tensor > 1 else Group()
        model = parallel.model
        layers = set(parallel.split.structure.layers)
        self._around_layers = {model, *(m for m in model.modules() if not layers.isdisjoint(m.modules()))}
        for module in dict.fromkeys([model, *(m for m in model.modules() if isinstance(m, PreTrainedModel))]):
            why = "a direct call gathers weights, or is refused"
            parallel.split.patches.keep(
                module.register_forward_pre_hook(self._enter, with_kwargs=True, prepend=True), why
            )
            parallel.split.patches.keep(module.register_forward_hook(self._leave, always_call=True), why)

    def run(self, chunk: Chunk, function: Callable[[], Any], *, is_guarded: bool) -> Any:
        """Run `function`, which calls the model, with the weights of one chunk."""
        parallel = self.parallel

        def guarded() -> Any:
            if self.layout.splits_model and (self._find_own_code() or is_guarded):
                kept = self._guards if outer_guard is None else {}  # a guard is not reentrant
                self._guard = kept[chunk] = kept.get(chunk) or WeightGuard(parallel, chunk)
            with self._guard or contextlib.nullcontext(), contextlib.nullcontext() if is_guarded else self.unguarded():
                return function()

        outer = (self._depth, self._num_pauses, self._guards_model_only)
        outer_guard = self._guard
        self._depth = 0
        self._num_pauses = 0
        self._guards_model_only = not is_guarded
        self._guard = None
        try:
            with self.managed(), contextlib.ExitStack() as contexts:
                parallel.gather_root_weights(chunk)  # inside, where FSDP2 sees this rank's parts as they are
                for context in parallel.split.call_contexts:
                    contexts.enter_context(context())
                contexts.enter_context(chunk.without_foreign_weights())
                return guarded()
        finally:
            self._depth, self._num_pauses, self._guards_model_only = outer
            self._guard = outer_guard

    @contextlib.contextmanager
    def holding_no_weights(self, is_guarded: bool) -> Iterator[None]:
        """For a user's code that runs on all stages at once, where each must refuse what another would."""
        outer = self._num_pauses, self._guard
        self._num_pauses = 0
        self._guard = WeightGuard(self.parallel, None) if is_guarded else None
        try:
            with self._guard or contextlib.nullcontext():
                yield
        finally:
            self._num_pauses, self._guard = outer

    def meet(self, action: str) -> None:
        """Outside the steps, with the ranks that a forward needs."""
        axes = {"tensor", "pipeline", *(LAYER_AXES if self.layout.pipeline > 1 else ())}
        axes |= {*SHARD_AXES} if self.parallel.plan.data_parallel.is_sharded else set()
        self.lockstep.meet(action, None if self.layout.expert > 1 else tuple(sorted(axes)))

    def forget_own_code(self) -> None:
        """The user may have set a hook or a forward since we last looked."""
        self._own_code = None

    @contextlib.contextmanager
    def managed(self) -> Iterator[None]:
        before = self.is_managed
        self.is_managed = True
        try:
            if WeightView.current is None:
                yield
            else:
                with stepping_aside():
                    yield
        finally:
            self.is_managed = before

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """For our own work in the middle of a user's step."""
        self._pause()
        try:
            yield
        finally:
            self._resume()

    def _find_own_code(self) -> set[nn.Module]:
        """The guard costs time in every torch call, so it pauses in transformers' own models, and in layers whose
        weights are whole as they run."""
        if self._own_code is not None:
            return self._own_code
        placements = self.parallel.placements
        self._own_code = holders_of_own_code(self.parallel.model)
        self._layer_hooks.undo()
        for layer in self.parallel.split.structure.layers if self._own_code else ():
            is_guarded = layer in self._own_code and any(p.splits for p in placements.within(layer))
            if isinstance(forward := vars(layer).get("forward"), CompiledForward):
                forward.is_eager = is_guarded  # the guard cannot see into a graph
            if not is_guarded:
                why = "the weight guard pauses"
                self._layer_hooks.keep(before_layer(layer, Party.WEIGHT_GUARD, self._pause), why)
                self._layer_hooks.keep(after_layer(layer, Party.WEIGHT_GUARD, self._resume, always_call=True), why)
        return self._own_code

    def _pause(self, *_: Any) -> None:
        self._num_pauses += 1
        if self._num_pauses == 1 and self._guard is not None:
            self._guard.pause()

    def _resume(self, *_: Any) -> None:
        self._num_pauses -= 1
        if self._num_pauses == 0 and self._guard is not None:
            self._guard.resume()

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        is_outermost = self._depth == 1
        if is_outermost and WeightView.current is not None:
            self._until_call_ends(stepping_aside())
        if module not in (self._own_code or ()):
            self._pause()
        elif self._guards_model_only and is_outermost:
            self._resume()
        if module in self._around_layers:  # a tower is whole
            self._refuse_partial_outputs(getattr(module, "config", None), kwargs)
        if not is_outermost:
            return
        self.num_calls += 1
        is_nested = compat.running_backward() != -1
        if is_nested and self.layout.pipeline > 1:
            raise PipelineRefusal(
                "The model is called from inside backward, as gradient caching does, and a pipeline's other stages "
                "cannot join that call. Call it in compute_loss alone."
            )
        if self.lockstep.is_voting:
            self._vote_on_call([*args, *kwargs.values()], is_nested)
        if is_nested:
            self._until_call_ends(self.parallel.nested_call())
        if self.is_managed:
            return
        if self.layout.pipeline > 1:
            raise Refusal(
                "This rank holds one stage of the model, which cannot run by itself. Call trainer.generate, "
                "trainer.predict or trainer.evaluate on all ranks."
            )
        self.meet("calls the model")
        refuse_unequal_inputs(self._tensor_ranks, (args, kwargs))
        self.parallel.gather_root_weights(self.parallel.chunks[0])

    def _vote_on_call(self, arguments: list[Any], is_nested: bool) -> None:
        shape = next((tuple(each.shape) for each in arguments if isinstance(each, Tensor)), ())
        adds_pass = self.backward_needs_replicas and torch.is_grad_enabled()
        self.lockstep.before_call(
            f"calls the model on an input of shape {shape}" + " without gradients" * (not torch.is_grad_enabled()),
            needs_replicas=self.forward_needs_replicas or (adds_pass and is_nested),
            adds_pass=adds_pass,
        )

    def _until_call_ends(self, context: contextlib.AbstractContextManager[None]) -> None:
        self._around_call = self._around_call or contextlib.ExitStack()
        self._around_call.enter_context(context)

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._depth -= 1
        if module not in (self._own_code or ()):
            self._resume()
        elif self._guards_model_only and self._depth == 0:
            self._pause()
        if not self.is_managed and self._depth == 0:
            self.parallel.release()
            self._refuse_partial_gradients(output)
        is_for_user = self.lockstep.is_voting or not self.is_managed
        if self._depth == 0 and is_for_user and self.layout.tensor > 1:
            mark_caches(output)
        if self._around_call is not None and self._depth == 0:
            self._around_call.close()
            self._around_call = None

    def _refuse_partial_gradients(self, output: Any) -> None:
        """Of a call outside the steps. Only a step keeps weights gathered for backward, and sums the ranks' terms."""
        is_sharded = self.parallel.plan.data_parallel.is_sharded
        trained = (each for each in self.parallel.placements.parameters if each.tensor.requires_grad)
        has_terms = self.layout.expert > 1 or any(each.partial_over for each in trained)

        def refuse(_: Tensor) -> None:
            if is_sharded or compat.is_full_backward():
                raise Refusal(
                    "This backward runs outside the trainer's steps, where a rank would get only its share of the "
                    "gradients. Compute them in compute_loss, or on the copy that trainer.gather_model() gives."
                )

        for leaf in compat.tree_leaves(output) if is_sharded or has_terms else ():
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(refuse)

    def _refuse_partial_outputs(self, config: Any, kwargs: dict[str, Any]) -> None:
        for name, instead in self._partial_outputs.items():
            if getattr(config, name, False) if kwargs.get(name) is None else kwargs[name]:
                who = "The call of the model" if self._depth == 1 else "The model's own forward"
                who = "The model's configuration" if getattr(config, name, False) else who
                raise Refusal(f"{who} sets {name}=True, and a rank would see only its own part. Use {instead}.")
