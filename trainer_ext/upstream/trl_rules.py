"""What TRL's trainers need on a layout. It imports none of them, and holds for any class that mixes one in.

Each step runs as if its replica were the only process. The files in trl/ make up what that leaves out.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from strategies.mesh.layout import Layout
from strategies.modules.known_code import names_in
from strategies.refusal import Refusal, refuse
from strategies.strategy import SplitModel
from trainer_ext.upstream.parts import Feature
from trainer_ext.upstream.trl.heads import SplitHeads
from trainer_ext.upstream.trl.metrics import RECORDED, PooledMetrics, saved_metrics
from trainer_ext.upstream.trl.online import OnlineSteps, prepare_ahead
from trainer_ext.upstream.trl.rollouts import SharedRollouts

_ONLINE = {"GRPOTrainer", "RLOOTrainer", "DistillationTrainer"}
_WITH_REFERENCE = {"DPOTrainer", "KTOTrainer"}
TESTED_TRAINERS = {"SFTTrainer", "RewardTrainer", "ORPOTrainer", "GKDTrainer", *_WITH_REFERENCE, *_ONLINE}
_LOSS_METHODS = {"compute_loss", "training_step", "prediction_step"}
Wrappers = dict[str, Callable[..., Any]]  # by a method's name, a function that takes the method and its arguments


class TrlRules:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
        self.name = next(iter(names), None)
        self.names = set(names)
        self.is_online = bool(self.names & _ONLINE)
        self.heads = SplitHeads(trainer)

    @property
    def features(self) -> list[Feature]:
        """Those that are named after one of the trainer's classes."""
        return [feature for feature in Feature if feature in self.names]

    @property
    def config_class(self) -> type | None:
        """TRL's class for this trainer's arguments."""
        for cls in type(self.trainer).__mro__:
            if cls.__module__.startswith("trl.") and cls.__name__ in TESTED_TRAINERS:
                return getattr(sys.modules[cls.__module__], cls.__name__.replace("Trainer", "Config"))
        return None

    @property
    def parameter_names(self) -> list[str]:
        """Of the constructor that takes the trainer's arguments, TRL's or else transformers'."""
        owners = (cls for cls in type(self.trainer).__mro__ if cls.__module__.startswith(("trl.", "transformers.")))
        return list(inspect.signature(next(owners).__init__).parameters)[1:]  # type: ignore[misc]

    def problems(self, layout: Layout) -> list[str]:
        has_evaluation = self.name is not None and getattr(self.trainer, "eval_dataset", None) is not None
        return self.refused_settings(layout) + (self._evaluation_problems(layout) if has_evaluation else [])

    def refused_settings(self, layout: Layout) -> list[str]:
        if self.name is None:
            return []
        has_pipeline = layout.pipeline > 1
        reads_parts = layout.splits_model and not self.is_online
        always_uses_vllm = self._setting("use_vllm") is None and self._setting("vllm_server_base_url") is not None
        if reads_parts and always_uses_vllm:  # the asynchronous trainers
            return [f"{self.name} would hand vLLM this rank's parts of the weights. Use plain data parallelism."]
        return [
            f"{name}=True {cause}. Leave it out."
            for name, applies, cause in (
                ("activation_offloading", has_pipeline, "keeps one micro-batch, and a pipeline has several in flight"),
                ("use_vllm", reads_parts, f"would have {self.name} hand vLLM this rank's parts of the weights"),
                ("use_transformers_continuous_batching", reads_parts, f"needs a whole model in {self.name}"),
            )
            if applies and self._setting(name)
        ]

    def check_reference(self, parallel: Any) -> None:
        """A stage can update its part of the reference only from the same part of the policy."""
        reference = getattr(self.trainer, "ref_model", None)
        if parallel.plan.pipeline is None or reference is None or not self._setting("sync_ref_model"):
            return
        calls = vars(reference).get("_frozen_calls")
        if calls is None or calls.parallel.pipeline.edges != parallel.pipeline.edges:
            raise Refusal("sync_ref_model=True needs the reference cut as the policy is. Set pipeline_layers.")

    @property
    def is_untested(self) -> bool:
        """Then its loss is treated as a user's."""
        return self.name is not None and self.name not in TESTED_TRAINERS

    @property
    def own_attributes(self) -> frozenset[str]:
        """Of the trainer: the records and counts that these rules keep right."""
        return _attributes_of_tested_classes(type(self.trainer).__mro__)

    @property
    def uses_engine(self) -> bool:
        """Whether vLLM or continuous batching generates, and not the model as it is split."""
        return self.is_online and any(map(self._setting, ("use_vllm", "use_transformers_continuous_batching")))

    @property
    def calls_teachers_unevenly(self) -> bool:
        """Of several teachers, a replica calls those that its rows name."""
        return "DistillationTrainer" in self.names and self.trainer._multi_teacher

    def fit_head(self, split: SplitModel) -> None:
        """For each model that the layout has split."""
        if self.name is not None:
            self.heads.add(split)

    def count_tokens(self, prompt: Any) -> int:
        """Roughly. A conversation's brackets and keys stand for its template."""
        return len(self.trainer._tokenizer(str(prompt))["input_ids"])

    def follow_planner(self, layout: Layout) -> None:
        """The arguments counted every rank as a replica. The generation batch stays, as the global batch does."""
        args = self.trainer.args
        if self.is_online and self._setting("generation_batch_size"):
            args.steps_per_generation = args.generation_batch_size // (
                args.per_device_train_batch_size * layout.num_replicas
            )

    def wrappers(
        self,
        layout: Layout,
        run_forward: Callable[..., Any],
        gathered: Callable[[], contextlib.AbstractContextManager],
        once_per_replica: Callable[..., Any],
    ) -> list[Wrappers]:
        """Those that go inside the layout's steps, innermost first."""
        wrappers: list[Wrappers] = []
        if self.names & _WITH_REFERENCE:
            wrappers.append({"compute_ref_log_probs": run_forward, "_precompute_ref_logps": self._precompute})
        if self.is_online and layout.world_size > layout.num_replicas:
            wrappers.append(SharedRollouts(self.trainer, once_per_replica).wrappers())
        if self.is_online and layout.num_replicas * layout.pipeline > 1:
            wrappers.append(OnlineSteps(self.trainer, gathered).wrappers())
        if layout.tensor > 1:
            wrappers.append(self.heads.wrappers(self.names))
        if layout.pipeline > 1 and "DistillationTrainer" in self.names:
            wrappers.append({"compute_loss": self._without_redirection})
        if layout.num_replicas > 1 and self._records_alone:
            evaluate = functools.partial(self._evaluate, layout)
            wrappers.append({"training_step": self._as_only_process, "prediction_step": evaluate})
        return wrappers

    def outer_wrappers(self, layout: Layout) -> Wrappers:
        """Those that go around the layout's steps."""
        is_pooled = layout.num_replicas > 1 and self._records_alone
        if not (is_pooled or (layout.pipeline > 1 and self.is_online)):
            return {}
        metrics = PooledMetrics(self.trainer, times_steps=self.is_online)
        return {"training_step": metrics.training_step, "prediction_step": metrics.prediction_step}

    def prepare_ahead(self, inputs: Any, is_training: bool) -> Any:
        """What an online trainer does first in a step. A pipeline runs the rest once for each chunk, and later."""
        if not is_training:
            refuse(self._evaluation_problems(self.trainer.accelerator.topology.layout))
        return self._as_only_process(prepare_ahead, self.trainer, inputs, is_training)

    def saved_metrics(self) -> Callable[[], None]:
        """Returns a function that drops the metrics which a loss records from now on."""
        return saved_metrics(self.trainer) if self.name is not None else lambda: None

    @contextlib.contextmanager
    def metrics_restored(self) -> Iterator[None]:
        restore = self.saved_metrics()
        yield
        restore()

    @property
    def _records_alone(self) -> bool:
        """Whether gathers in a step see this replica's micro-batch alone.

        KTO and the online trainers gather for their losses. The others do for metrics alone, and a subclass's own
        gathers may be meant to span the replicas, as they do in any other trainer.
        """
        if self.is_online or "KTOTrainer" in self.names:
            return True
        owners = [cls for cls in type(self.trainer).__mro__ if _LOSS_METHODS & vars(cls).keys()]
        is_unchanged = all(cls.__module__.startswith(("trl.", "transformers.")) for cls in owners)
        may_generate = any("training_step" in vars(cls) for cls in owners if cls.__module__.startswith("trl."))
        return is_unchanged and self.name is not None and not (self.is_untested and may_generate)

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

    def _as_only_process(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Gathers see this replica's batch alone. A batch that only keeps the replica in step records nothing."""
        state = self.trainer.accelerator.step_state
        is_padding = state.batch is not None and state.batch.is_padding
        with state.restored(), self.metrics_restored() if is_padding else contextlib.nullcontext():
            state.is_local = True
            return method(*args, **kwargs)


@functools.cache
def _attributes_of_tested_classes(classes: tuple[type, ...]) -> frozenset[str]:
    """The private ones that their code names. A subclass may well change a public one, such as `beta`."""
    tested = [cls for cls in classes if cls.__module__.startswith("trl.") and cls.__name__ in TESTED_TRAINERS]
    methods = [inspect.unwrap(each) for cls in tested for each in vars(cls).values() if inspect.isfunction(each)]
    private = {name for method in methods for name in names_in(method.__code__) if name.startswith("_")}
    return frozenset({*private, *RECORDED} if tested else ())
