"""`Trainer` on any layout."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.pipeline.schedule.timeline import Timeline
from strategies.refusal import refuse
from trainer_ext.arguments import AutoParallelArguments, as_config
from trainer_ext.checkpoints.mixins.resuming import Resuming
from trainer_ext.checkpoints.whole_model import WholeModel
from trainer_ext.config.global_batch import fit_accumulation
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.unsupported import refused_fields
from trainer_ext.model.guards.equal_copies import STEPS_BETWEEN_CHECKS, check_equal_copies
from trainer_ext.model.guards.lockstep import Lockstep
from trainer_ext.model.guards.weight_view import stepping_aside
from trainer_ext.model.planning.gradient_check import check_gradient_path
from trainer_ext.model.planning.plan import ParallelPlan
from trainer_ext.model.summary import describe
from trainer_ext.planner.auto import choose_layout
from trainer_ext.runtime.logs import report
from trainer_ext.runtime.process_group import join_launched_processes, num_ranks
from trainer_ext.runtime.watchdog import Watchdog
from trainer_ext.training.accelerator import ReplicaAccelerator
from trainer_ext.training.callbacks import CallbackSync
from trainer_ext.training.data import rebalance
from trainer_ext.training.data.dataloader import ReplicaLoader
from trainer_ext.training.data.own_batches import alike_on_all_ranks
from trainer_ext.training.engines.continuous_batching import ContinuousBatching
from trainer_ext.training.engines.engine import Engine
from trainer_ext.training.frozen_models import FrozenModels
from trainer_ext.training.frozen_tokens import FrozenTokens
from trainer_ext.training.generation import generate_alike
from trainer_ext.training.once_per_replica import OncePerReplica
from trainer_ext.training.optimizers.conventions import convention_wrappers, make_master_weights
from trainer_ext.training.optimizers.fitting import fit_optimizer
from trainer_ext.training.overrides import unknown_overrides
from trainer_ext.training.replica_functions import spanning_replicas
from trainer_ext.training.startup_check import check_features
from trainer_ext.training.step_check import check_step
from trainer_ext.upstream.checks import require
from trainer_ext.upstream.parts import Feature
from trainer_ext.upstream.trainer import BETWEEN_STEPS, TrainerAdapter
from trainer_ext.upstream.trl.engines import engine_wrappers
from trainer_ext.upstream.trl.groups import KeptGroups
from trainer_ext.upstream.trl.loading import loading_with
from trainer_ext.upstream.trl.vllm_backend import adopting_vllm
from trainer_ext.upstream.trl_rules import TrlRules
from trainer_ext.weights.lazy import identify_weights
from trainer_ext.weights.load_lazily import load_lazily_if_possible

_COLLECTIVE_METHODS = ("train", "evaluate", "predict", "generate", "pipeline_timeline")


class AutoParallelTrainer(Resuming):
    """Trains on the layout that `args` gives, with the results of the upstream `Trainer` in one process.

    It takes what `Trainer` takes. `tensor_plan` maps module patterns to styles, and overrides the plan that
    is registered for the model. Every rank must build the trainer and call its methods.
    """

    def __init__(self, *args: Any, tensor_plan: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        self._patches = Patches()  # on the trainer and its parts; those on the model are the split's
        self._tensor_plan = tensor_plan
        self._steps = None
        self._watchdog = None
        self._strategy_logs: dict[str, float] = {}
        self._trl = TrlRules(self)
        self._groups = KeptGroups(self, self._may_move_rows, lambda: self._get_steps().place_in_step())
        require(Feature.TRAINING, *self._trl.features)
        if config_class := self._trl.config_class:
            args = tuple(as_config(each, config_class) for each in args)
            kwargs = {name: as_config(each, config_class) for name, each in kwargs.items()}
        self._inputs = dict(zip(self._trl.parameter_names, args, strict=False)) | kwargs
        self._engine = Engine(ContinuousBatching(self), self._get_steps, self._as_whole, self._watched)
        vllm = adopting_vllm(type(self), self._engine) if self._trl.is_online else contextlib.nullcontext()
        with self._loading_lazily([*args, *kwargs.values()]), vllm:
            super().__init__(*args, **kwargs)
        del self._inputs  # the planner's view of the data and the optimizer, before Trainer has stored them
        parallel = self._get_parallel()
        self._trl.check_reference(parallel)
        if self.optimizer is not None:
            fit_optimizer(self.optimizer, parallel.placements, self._options.offloaded)
        self.accelerator.rng_tracker.start()
        self._callback_sync = CallbackSync(
            self.callback_handler,
            self._get_parallel,
            self.accelerator.step_state,
            self._before_event,
            self._showing_whole_model,
        )
        self._patches.set(self.callback_handler, "call_event", self._callback_sync, "all ranks follow one's decision")
        # On the instance, so that they wrap a subclass's override whether or not it calls super().
        self._wrap(
            "it runs on the layout",
            get_train_dataloader=self._wrap_loader,
            get_batch_samples=self._fetch,
            training_step=lambda *a, **k: self._with_frozen_models(self._current_steps().train, *a, **k),
            prediction_step=lambda *a, **k: self._with_frozen_models(self._get_steps().predict, *a, **k),
        )
        self._wrap("an argument asks for DeepSpeed's way", **convention_wrappers(self.args))
        topology = self.accelerator.topology
        self._wrap("TRL logs the metrics of its own micro-batches", **self._groups.outer_wrappers())
        self._wrap("TRL logs one process's metrics", **self._trl.outer_wrappers(topology.layout))
        overridden = unknown_overrides(self, BETWEEN_STEPS)
        self._wrap("it sees the whole model", **dict.fromkeys(overridden, self._call_on_whole_model))
        state = self.accelerator.step_state
        self._watchdog = Lockstep.of(topology).watchdog = watchdog = Watchdog(
            topology.cpu_world, self._options.absent_rank_timeout, self.args.ddp_timeout, lambda: bool(state.backward)
        )
        for name in (*_COLLECTIVE_METHODS, *["save_model", "gather_model"] * topology.layout.splits_model):
            self._patches.set(self, name, watchdog.collective(getattr(self, name)), "to notice a rank that is absent")

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """`model.generate` on any layout, from a callback too. Call it on all ranks, with the same arguments."""
        return generate_alike(self._get_steps(), *args, **kwargs)

    def named_weights(
        self, merge_adapters: bool = False, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor that `save_pretrained` would write, under its name there, on this rank's device.

        Of a model with adapters those are the adapters, or with `merge_adapters` the merged model. A quantized base
        comes out unquantized, and `dtype` casts them. The tensors may be the model's own, so don't change them. All
        ranks must call it, and read it to its end.
        """
        stream = self._whole_model().saved_tensors(merge_adapters, dtype)

        def named_weights() -> dict[str, Tensor] | None:
            return next(stream, None)

        read = self._watched(named_weights) if self.accelerator.topology.layout.splits_model else named_weights
        return (entry for tensors in iter(read, None) for entry in tensors.items())

    def gather_model(self) -> nn.Module:
        """An ordinary, whole copy of the model in host memory, with its adapters. Call it on all ranks.

        A quantized base comes out unquantized. It is refused if a machine cannot hold a copy for each of its ranks.
        """
        return self._whole_model().in_host_memory()

    def pipeline_timeline(self) -> Timeline:
        """The last training step as the first replica's stages ran it, in seconds. Call it on all ranks."""
        pipeline = self._get_steps().pipeline
        topology = self.accelerator.topology
        executor = pipeline.last_executor if pipeline else None
        if executor is None:
            raise ValueError("There is no pipeline step to show. Train with pipeline_parallel_degree above 1 first.")
        recorded = topology.cpu_world.all_gather_object(executor.timed_jobs())
        stages = [recorded[topology.layout.rank_at(pipeline=stage)] for stage in range(topology.pipeline.size)]
        return Timeline(f"{self._options.pipeline_schedule_mode}, step {self.state.global_step}", stages)

    # Overrides of Trainer's public methods.

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        is_first = not hasattr(self, "_options")
        is_planned = getattr(args, "auto_parallel", False)  # the planner turns it off
        layout = self._choose_layout()
        self._options = ParallelOptions.of(args)
        super().create_accelerator_and_postprocess()
        topology = self._connect_ranks(layout)
        Lockstep.of(topology).watchdog = self._watchdog
        self.accelerator = ReplicaAccelerator.adopt(
            self.accelerator, self._patches, topology, self._get_parallel, self._place_model
        )
        if is_planned:
            self._trl.follow_planner(layout)
        if is_first:  # TRL's constructors go on to use both
            self._frozen = FrozenModels(topology, args, self._watched, self._trl.fit_head)
            self._frozen_tokens = FrozenTokens(self._options, args)
            self._wrap("a prompt's completions stay together", **self._groups.wrappers())
            collectives = [(self, "generate"), (self.accelerator, "wait_for_everyone")]
            collectives += [(self._engine, "generate"), (self._engine, "refresh")]
            once = OncePerReplica(topology, lambda: [self.model, *self._frozen.models], collectives)
            for wrappers in self._trl.wrappers(layout, self._run_forward, self._gathered, once):
                self._wrap("it runs the model outside a step, or is written for DDP", **wrappers)
            if self._trl.uses_engine:
                self._wrap("an engine generates, with whole weights", **engine_wrappers(self, self._engine))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._notice_changed_model()
        self.accelerator.rng_tracker.start()  # the sampler takes its seed before on_train_begin
        with spanning_replicas(self.accelerator), stepping_aside():  # an override's view ends where the loop begins
            return super().train(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        if not self.is_in_train:
            self._notice_changed_model()
        self._current_steps()
        accelerator = self.accelerator
        parallel = self._get_parallel()
        parallel.fast_paths.agree()
        if self.args.ddp_broadcast_buffers is not False:
            parallel.share_buffers()
        self.gather_function = functools.partial(
            accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        state = accelerator.step_state
        with state.restored(), parallel.released_after(), spanning_replicas(accelerator), self._frozen.released_after():
            state.is_collecting = True
            state.shares_batches = True
            state.batch = None
            loader = accelerator.prepare_data_loader(dataloader)
            loop = super(TrainerAdapter, self).evaluation_loop
            # Another class's loop may change a batch before it asks for its result.
            if (pipeline := self._get_steps().pipeline) and getattr(loop, "__func__", None) is Trainer.evaluation_loop:
                loader = pipeline.reading_ahead(loader)
            parallel.running.forget_tables()
            with self._metrics_on_whole_model():
                output = super().evaluation_loop(loader, *args, **kwargs)
        parallel.running.refuse_differences()
        return output

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        self._callback_sync.expects_report = True
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self._callback_sync.expects_report = False

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._steps and self._steps.holds(logs):
            return
        if "loss" in logs:
            logs.update(self._strategy_logs)
            self._strategy_logs = {}
        super().log(logs, *args, **kwargs)

    def get_tp_size(self) -> int:
        """Upstream losses multiply by `num_processes // get_tp_size()` to undo DDP's averaging. We sum."""
        return self.accelerator.num_processes

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._micro_batch_size * args.gradient_accumulation_steps * self.accelerator.topology.batch.size

    def get_num_trainable_parameters(self) -> int:
        return sum(p.shape.numel() for p in self._get_parallel().placements.parameters if p.tensor.requires_grad)

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        """Of the full model. `Trainer` sums them over the ranks, so one rank of each replica reports."""
        info = self.accelerator.step_state.batch
        name = getattr(self.model, "main_input_name", "input_ids")
        if self.accelerator.topology.cpu_model.rank or (info and info.is_padding) or name not in inputs:
            return 0
        return 6 * inputs[name].numel() * self._num_multiplied_parameters

    # Hooks of `TrainerAdapter`. The mixins in checkpoints/ have the others.

    def _count_items(self, count_upstream: Callable[[], Any]) -> Tensor | int | None:
        """This replica's own count. A training step adds the others'; an evaluation batch stands alone."""
        state = self.accelerator.step_state
        with state.restored():
            state.is_local = True
            state.batch = None
            return count_upstream()

    def _is_step_ending(self) -> bool:
        return self._get_steps().is_next_the_last

    def _between_steps(self, log_save_evaluate: Callable[[], None], grad_norm: Any) -> None:
        logs_loss = self.control.should_log and self.state.global_step > self._step_of_last_log
        self._callback_sync.expects_report = logs_loss
        if logs_loss:
            for strategy in self._get_parallel().plan.strategies:
                self._strategy_logs |= strategy.logs()
        if self.control.should_log:
            self._check_gradient_norm(grad_norm)
        if self.state.global_step % STEPS_BETWEEN_CHECKS == 0:
            check_equal_copies(self._placements_at_rest())
        counts = self._get_parallel().fast_paths.counts
        self._strategy_logs |= counts.end_step(logs_loss)
        if self._preemption:
            self._preemption.between_steps(log_save_evaluate, self)
        else:
            log_save_evaluate()
        self._send_users_files()
        counts.start_clock()

    # Ours.

    def _loading_lazily(self, inputs: list[Any]) -> contextlib.AbstractContextManager:
        """TRL's constructors load the models that they are given by name, and their references."""
        if not any(isinstance(each, AutoParallelArguments) and each.may_split_model for each in inputs):
            return contextlib.nullcontext()
        return loading_with(type(self), load_lazily_if_possible, identify_weights)

    def _choose_layout(self) -> Layout:
        """Joins the process group, and refuses what this layout or this version of transformers cannot do."""
        args = self.args
        join_launched_processes(args)
        check_step(AutoParallelTrainer, args)
        if getattr(args, "auto_parallel", False):
            make_master_weights(self.model, args)  # the planner counts their bytes
            choose_layout(self, self._inputs, self._tensor_plan)
        problems = refused_fields(args, num_ranks(args)) + fit_accumulation(args, num_ranks(args))
        layout = ParallelOptions.of(args).resolve(num_ranks(args), args.gradient_accumulation_steps, problems)
        refuse(self._trl.refused_settings(layout))  # before TRL's constructor acts on them
        check_features(self, layout)
        return layout

    def _connect_ranks(self, layout: Layout) -> Topology:
        return Topology(layout, self.args.device, timedelta(seconds=self.args.ddp_timeout))

    def _check_torch(self, plan: ParallelPlan) -> None:
        check_gradient_path(plan, self.accelerator.topology, self.args.torch_compile)

    def _whole_model(self) -> WholeModel:
        if not self.is_in_train:
            self._notice_changed_model()
        return self._as_whole()

    def _as_whole(self) -> WholeModel:
        return WholeModel(self._get_parallel(), self._skeleton)

    def _gathered(self) -> contextlib.AbstractContextManager:
        """Beside an engine, only a rollout function may call the model, and few do. So memory comes first."""
        if not self._trl.uses_engine:
            return self._generation.gathered()
        has_rollouts = getattr(self, "rollout_func", None) is not None
        return self._generation.gathered_if_room() if has_rollouts else contextlib.nullcontext()

    def _wrap(self, why: str, **wrappers: Callable[..., Any]) -> None:
        """Each wrapper takes the method of its name, and then that method's arguments."""
        for name, wrapper in wrappers.items():
            method = getattr(self, name)
            self._patches.set(self, name, functools.wraps(method)(functools.partial(wrapper, method)), why)

    def _may_move_rows(self) -> bool:
        steps = self._get_steps()
        return steps.parallel.fast_paths.tokens.gains_from_other_batches(steps.overrides.reader)

    def _fetch(self, get_batch_samples: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = self._get_steps()
        if steps.overrides.has_own_batches:
            key = self.args.seed, self.state.global_step
            get_batch_samples = alike_on_all_ranks(get_batch_samples, self.accelerator.rng_tracker, key)
        return steps.fetch(get_batch_samples, *args, **kwargs)

    def _before_event(self, event: str) -> None:
        if event not in ("on_train_begin", "on_pre_optimizer_step", "on_step_end", "on_train_end"):
            return
        steps = self._get_steps()
        state = self.state
        if event == "on_train_begin":
            self.accelerator.rng_tracker.start()
            steps.parallel.fast_paths.begin_training(steps.overrides.reader)
            steps.parallel.fast_paths.agree()
            steps.state.may_differ = True  # the callbacks are yet to hear of it
            if self.is_world_process_zero():
                report(describe(steps.parallel, self.args, steps.overrides.reader))
        elif event == "on_pre_optimizer_step":
            steps.state.batch = None
            self._frozen.release()
        elif event == "on_step_end":
            steps.parallel.produced = set()
            if steps.epoch_share is not None and state.epoch:
                state.epoch = math.ceil(state.epoch) - 1 + steps.epoch_share
        elif event == "on_train_end":
            steps.abandon()
            self._frozen.release()
            self.accelerator.rng_tracker.finish()

    def _wrap_loader(self, get_train_dataloader: Callable[[], Any]) -> ReplicaLoader:
        with contextlib.nullcontext() if self._trl.is_online else self._get_steps().as_one_process():
            loader = self.accelerator.prepare_data_loader(get_train_dataloader())
            topology = self.accelerator.topology
            if topology.world.size == 1 or not rebalance.is_rebalancing(loader):
                return loader
            steps = self._get_steps()
            skips_padding = steps.parallel.fast_paths.tokens.is_meant_to_skip(steps.overrides.reader)
            for_one = rebalance.as_in_one_process(loader.loader, self.args, topology.batch.size, skips_padding)
            return self.accelerator.prepare_data_loader(for_one)
