"""The part of the trainer that applies the layout to its models, and applies it anew when the model changes."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from strategies.modules.outline import outline_of
from strategies.modules.patches import Patches
from strategies.refusal import Refusal
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.guards.refusals import is_split
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.model.parallelize import parallelize
from trainer_ext.model.planning.plan import ParallelPlan, plan_model
from trainer_ext.model.skeleton import Skeleton
from trainer_ext.runtime.watchdog import Watchdog
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.training.frozen_models import FrozenModels
from trainer_ext.training.frozen_tokens import FrozenTokens
from trainer_ext.training.generation import Generation
from trainer_ext.training.optimizers.conventions import make_master_weights
from trainer_ext.training.overrides import UserOverrides
from trainer_ext.training.steps import Steps
from trainer_ext.upstream.trainer import TrainerAdapter
from trainer_ext.upstream.trl.losses import scoring_labels_alone
from trainer_ext.upstream.trl_rules import TrlRules


class AppliedLayout(TrainerAdapter):
    accelerator: ReplicaAccelerator
    model: Any
    # `AutoParallelTrainer` sets these as it is built.
    _options: ParallelOptions
    _tensor_plan: Mapping[str, str] | None
    _steps: Steps | None
    _watchdog: Watchdog | None
    _trl: TrlRules
    _frozen: FrozenModels
    _frozen_tokens: FrozenTokens
    _check_torch: Callable[[ParallelPlan], None]

    def _get_steps(self) -> Steps:
        """Applies the layout to `self.model`, the first time that it is asked about that model. Collective then."""
        if self._steps is None or self._steps.parallel.model is not self.model:
            model = self.model
            topology = self.accelerator.topology
            if is_split(model):
                raise Refusal(
                    "This model was split by another trainer. Go on with that one, or save the model and load it anew."
                )
            make_master_weights(model, self.args)
            overrides = UserOverrides.of(self, self.compute_loss_func)
            problems = overrides.problems(topology.layout)
            plan = plan_model(
                model, self._options, topology.layout, self._tensor_plan, problems, self.args, overrides.may_refuse
            )
            self._check_torch(plan)
            counts = hasattr(model, "num_parameters")
            self._num_multiplied_parameters = model.num_parameters(exclude_embeddings=True) if counts else 0
            self._skeleton = Skeleton(model)
            parallel = parallelize(plan, self.args, topology)
            self._trl.fit_head(parallel.split)
            frozen = self._frozen
            self._steps = steps = Steps(
                self, self.accelerator, parallel, overrides, frozen.cut, lambda: frozen.parallels
            )
            all_stages = steps.pipeline.all_stages if steps.pipeline else None
            self._generation = Generation(steps.calls, self.args, self._watched, all_stages)
            self._outline = outline_of(model)
            self._skeleton.note_settings(model)
        return self._steps

    def _current_steps(self) -> Steps:
        """A callback may have pruned, added or replaced weights. A model that is not split is then taken on anew."""
        steps = self._get_steps()
        if not steps.topology.layout.splits_model and outline_of(self.model) != self._outline:
            steps.close()
            self._steps = None
            self._get_steps().go_on_from(steps)
        return self._get_steps()

    def _get_parallel(self) -> ParallelModel:
        return self._get_steps().parallel

    def _notice_changed_model(self) -> None:
        steps = self._steps
        if steps is None or steps.parallel.model is not self.model:
            return
        steps.overrides = UserOverrides.of(self, self.compute_loss_func)
        steps.calls.forget_own_code()
        steps.replica_trial.start_over()
        if steps.pipeline is not None:
            steps.pipeline.forget_loss_pattern()
        steps.abandon()
        steps.parallel.release()
        if outline_of(self.model) == self._outline:
            return
        if steps.topology.layout.splits_model:
            raise Refusal(
                "The model's parameters changed after it was split. Change them before you build the trainer."
            )
        self._steps = None

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Not while batches are fetched, where a rank may be late for a good reason."""
        if self._watchdog is None or self.accelerator.step_state.shares_batches:
            return function
        return self._watchdog.collective(function)

    def _showing_whole_model(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a user's code sees whole weights and gradients. A loss has the weight guard in place of this."""
        steps = self._steps
        if steps is None or steps.calls.is_managed or steps.topology.layout.is_plain:
            return contextlib.nullcontext()
        has_parts = steps.topology.layout.splits_model or steps.is_open
        return steps.users.view.active() if has_parts else contextlib.nullcontext()

    def _call_on_whole_model(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._showing_whole_model():
            return method(*args, **kwargs)

    def _metrics_on_whole_model(self) -> Patches:
        """For an evaluation, since the user may set these at any time."""
        patches = Patches()
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if (function := getattr(self, name)) is not None and self.accelerator.topology.layout.splits_model:
                wrapper = functools.update_wrapper(functools.partial(self._call_on_whole_model, function), function)
                patches.set(self, name, wrapper, "it sees the whole model")
        return patches

    def _place_model(self, model: nn.Module, is_frozen: bool) -> bool:
        if model is self.model:
            self._get_steps()
            return True
        if not is_frozen or (self._steps and self._steps.calls.is_managed):  # within a step, not all ranks may be here
            return False
        is_split_now = self._frozen.split(
            model,
            self.model,
            self._options,
            self._tensor_plan,
            is_reference=self._trl.name is not None,
            is_called_unevenly=self._trl.calls_teachers_unevenly,
        )
        self._frozen_tokens.add(model, self.model)
        return is_split_now

    def _with_frozen_models(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a function that may call reference, teacher or reward models."""
        overrides = self._steps.overrides if self._steps else UserOverrides.of(self, self.compute_loss_func)
        with self._frozen_tokens.active(overrides.reader), scoring_labels_alone():
            return self._frozen.run(self.model, function, *args, **kwargs)

    def _run_forward(self, method: Callable[..., Any], model: nn.Module, inputs: Any) -> Any:
        """A method that runs `model` without gradients, as a prediction step does, but outside the loops."""
        with self._frozen.released_after():
            if model is not self.model:
                return self._with_frozen_models(method, model, inputs)
            steps = self._get_steps()
            tracker = self.accelerator.rng_tracker
            if tracker.common.state is None:
                tracker.start()
            with steps.parallel.released_after():
                return steps.predict(method, model, inputs)
