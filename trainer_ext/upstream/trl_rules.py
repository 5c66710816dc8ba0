"""What TRL's trainers need on a layout. It imports none of them, and holds for any class that mixes one in.

Most are written for one process, and need nothing. Those that generate their own batches are written for
DistributedDataParallel: each process counts its own micro-batches, and gradients are averaged.
"""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from strategies.mesh.layout import Layout
from strategies.refusal import Refusal, refuse
from trainer_ext.upstream.parts import Feature

_ONLINE = {"GRPOTrainer", "RLOOTrainer", "DistillationTrainer"}
_WITH_REFERENCE = {"DPOTrainer", "KTOTrainer"}
_METRIC_ATTRIBUTES = ("_metrics", "_stored_metrics", "_total_train_tokens")
_TESTED = {"SFTTrainer", "RewardTrainer", "ORPOTrainer", "GKDTrainer", *_WITH_REFERENCE, *_ONLINE}


class _Prepared(dict[str, Any]):
    """A batch that has been generated and scored."""

    step: int  # the trainer's count of micro-batches before it


class TrlRules:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
        self.name = next(iter(names), None)
        self.names = set(names)
        self.is_online = bool(self.names & _ONLINE)

    @property
    def features(self) -> list[Feature]:
        """Those that are named after one of the trainer's classes."""
        return [feature for feature in Feature if feature in self.names]

    def problems(self, layout: Layout) -> list[str]:
        if self.name is None:
            return []
        trainer = self.trainer
        has_pipeline = layout.pipeline > 1
        problems = [
            f"{name}=True {cause}. Leave it out."
            for name, applies, cause in (
                ("activation_offloading", has_pipeline, "keeps one micro-batch, and a pipeline has several in flight"),
                ("use_vllm", layout.splits_model, "would hand vLLM this rank's parts of the weights"),
                ("use_transformers_continuous_batching", layout.splits_model, "needs the full model on each rank"),
            )
            if applies and self._setting(name)
        ]
        has_evaluation = getattr(trainer, "eval_dataset", None) is not None
        return problems + (self._evaluation_problems(layout) if has_evaluation else [])

    def check_reference(self, parallel: Any) -> None:
        """A stage can update its part of the reference only from the same part of the policy."""
        reference = getattr(self.trainer, "ref_model", None)
        if parallel.plan.pipeline is None or reference is None or not self._setting("sync_ref_model"):
            return
        calls = vars(reference).get("_frozen_calls")
        if calls is None or calls.parallel.pipeline.edges != parallel.pipeline.edges:
            raise Refusal("sync_ref_model=True needs the reference cut as the policy is. Set pipeline_layers.")

    def warnings(self, layout: Layout) -> list[str]:
        warnings = []
        if self.name is not None and self.name not in _TESTED and layout.world_size > 1:
            warnings.append(f"{self.name} has not been compared with one process. Try a short run on both first.")
        if not self.is_online:
            return warnings
        depends_on_rows = {
            "loss_type='bnpo'": self._setting("loss_type") == "bnpo",
            "top_entropy_quantile": self._setting("top_entropy_quantile") not in (None, 1),
            "entropy_coef": self._setting("entropy_coef") or self._setting("use_adaptive_entropy"),
            "a router's auxiliary loss": getattr(self.trainer, "aux_loss_enabled", False),
        }
        warnings += [
            f"With {name}, the loss depends on which completions share a micro-batch. Each replica sorts its own, so "
            "the result depends on the number of replicas, as it does in TRL."
            for name, is_set in depends_on_rows.items()
            if is_set and layout.num_replicas > 1
        ]
        if self._setting("use_adaptive_entropy"):
            warnings.append("Checkpoints don't hold the adapted entropy_coef. To resume, pass the last one logged.")
        return warnings

    @property
    def calls_teachers_unevenly(self) -> bool:
        """Of several teachers, a replica calls those that its rows name."""
        return "DistillationTrainer" in self.names and self.trainer._multi_teacher

    def follow_planner(self, layout: Layout) -> None:
        """The arguments counted every rank as a replica. The generation batch stays, as the global batch does."""
        args = self.trainer.args
        if self.is_online and self._setting("generation_batch_size"):
            args.steps_per_generation = args.generation_batch_size // (
                args.per_device_train_batch_size * layout.num_replicas
            )

    def wrappers(
        self, layout: Layout, run_forward: Callable[..., Any], gathered: Callable[[], contextlib.AbstractContextManager]
    ) -> dict[str, Callable[..., Any]]:
        """For some of the trainer's methods, a function that takes the method and then its arguments."""

        def generate_unevenly(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            """Tools and rollout functions call `generate` as often as each replica's texts need."""
            is_uneven = getattr(self.trainer, "tools", None) or getattr(self.trainer, "rollout_func", None)
            with gathered() if is_uneven else contextlib.nullcontext():
                return method(*args, **kwargs)

        wrappers: dict[str, Callable[..., Any]] = {}
        if self.names & _WITH_REFERENCE:
            wrappers |= {"compute_ref_log_probs": run_forward, "_precompute_ref_logps": self._precompute}
        if layout.num_replicas > 1 and "KTOTrainer" in self.names:  # it would pool its KL term over the replicas
            wrappers["compute_loss"] = self._as_only_process
        if layout.pipeline > 1 and self.is_online:
            wrappers["_prepare_inputs"] = lambda method, inputs: (
                inputs if isinstance(inputs, _Prepared) else method(inputs)
            )
            wrappers["training_step"] = self._at_prepared_step
        if layout.pipeline > 1 and "DistillationTrainer" in self.names:
            wrappers["compute_loss"] = self._without_redirection
        if layout.num_replicas > 1 and self.is_online:
            wrappers |= {
                "training_step": self._as_averaged,
                "prediction_step": functools.partial(self._evaluate, layout),
                "_generate": generate_unevenly,
            }
        return wrappers

    def prepare_ahead(self, inputs: Any, is_training: bool) -> Any:
        """What an online trainer does first in a step. A pipeline runs the rest once for each chunk, and later."""
        trainer = self.trainer
        prepare = self.trainer._prepare_inputs
        if is_training:
            trainer.model.train()
        elif trainer.accelerator.num_processes > 1:
            refuse(self._evaluation_problems(trainer.accelerator.topology.layout))
            prepare = functools.partial(self._as_only_process, prepare)
        prepared = _Prepared(prepare(inputs))
        prepared.step = trainer._step
        trainer._step = trainer._step + is_training
        return prepared

    def saved_metrics(self) -> Callable[[], None]:
        """Returns a function that drops the metrics which a loss records from now on."""
        own = vars(self.trainer) if self.name is not None else {}
        saved = {name: _copy_metrics(own[name]) for name in _METRIC_ATTRIBUTES if name in own}
        return functools.partial(own.update, saved)

    @contextlib.contextmanager
    def metrics_restored(self) -> Iterator[None]:
        restore = self.saved_metrics()
        yield
        restore()

    def _at_prepared_step(
        self, training_step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(inputs, _Prepared):
            return training_step(model, inputs, *args, **kwargs)
        now = self.trainer._step
        self.trainer._step = inputs.step
        try:
            return training_step(model, inputs, *args, **kwargs)
        finally:
            self.trainer._step = now

    def _without_redirection(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For DDP's sake it runs its whole loss as the student's forward, in which a pipeline would see one call."""
        self.trainer._forward_redirection = lambda wrapper, model, method, *given, **named: method(*given, **named)
        return compute_loss(*args, **kwargs)

    def _setting(self, name: str) -> Any:
        return getattr(getattr(self.trainer, "args", None), name, None)

    def _evaluation_problems(self, layout: Layout) -> list[str]:
        size = self._setting("per_device_eval_batch_size")
        group = self._setting("num_generations_eval") or self._setting("num_generations") or 1
        if not self.is_online or layout.num_replicas == 1 or size % group == 0:
            return []
        return [
            f"per_device_eval_batch_size={size} cuts through groups of {group} completions, and each replica scores "
            f"its own batches. Make it a multiple of {group}."
        ]

    def _evaluate(self, layout: Layout, prediction_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        refuse(self._evaluation_problems(layout))
        return self._as_only_process(prediction_step, *args, **kwargs)

    def _precompute(self, method: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """The main process writes the result for all to read, but a dataset in memory has a folder on each rank."""
        state = self.trainer.accelerator.step_state
        with state.restored():
            state.writes_own_files = not getattr(dataset, "cache_files", None)
            return method(dataset, *args, **kwargs)

    def _as_averaged(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Inside a step: takes the counts back to one replica's, and makes the sum over replicas a mean."""
        trainer = self.trainer
        state = self.trainer.accelerator.step_state
        size = trainer.accelerator.num_processes
        backward = state.backward
        if state.batch.num_real < size:
            raise Refusal(f"{self.name} needs a batch for every replica. Have the sampler drop a short last round.")
        counts = trainer.args.gradient_accumulation_steps, trainer.current_gradient_accumulation_steps
        trainer.args.gradient_accumulation_steps = counts[0] // size
        trainer.current_gradient_accumulation_steps = counts[1] // size
        try:
            with state.restored():
                state.backward = lambda loss, **options: backward(loss / size, **options)
                return self._at_prepared_step(training_step, *args, **kwargs) / size
        finally:
            trainer.args.gradient_accumulation_steps, trainer.current_gradient_accumulation_steps = counts

    def _as_only_process(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Gathers see this replica's batch alone. The metrics that it records are pooled afterwards."""
        trainer = self.trainer
        state = self.trainer.accelerator.step_state
        metrics = trainer._metrics
        before = getattr(trainer, "_total_train_tokens", 0)
        trainer._metrics = own = {mode: defaultdict[str, list](list) for mode in metrics}
        try:
            with state.restored():
                state.is_local = True
                result = method(*args, **kwargs)
        finally:
            trainer._metrics = metrics
        reports = trainer.accelerator.gather_object([(own, getattr(trainer, "_total_train_tokens", 0) - before)])
        num_tokens = sum(count for _, count in reports)
        trainer._total_train_tokens = before + num_tokens
        for report, count in reports:
            for mode, lists in report.items():
                for name, values in lists.items():
                    if name == "num_tokens":  # a running total
                        metrics[mode][name] = [values[-1] - count + num_tokens]
                    else:
                        metrics[mode][name] += values
        return result


def _copy_metrics(metrics: Any) -> Any:
    """Lists of numbers, in mappings. They may be long, and `deepcopy` would visit each number."""
    other = copy.copy(metrics)
    if isinstance(metrics, dict):
        other.update({key: _copy_metrics(value) for key, value in metrics.items()})
    return other
