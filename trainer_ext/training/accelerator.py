"""The `Accelerator` that `Trainer` and users' code talk to. To it, the processes are the data replicas."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from strategies.compat import tree_leaves
from strategies.mesh.collectives import Group
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.parameters import gradient_sync
from strategies.pipeline.remote_tensor import results_are_discarded
from strategies.refusal import Refusal
from trainer_ext.model.full_state import full_state_dict
from trainer_ext.model.guards.lockstep import Lockstep
from trainer_ext.model.guards.refusals import is_split
from trainer_ext.model.parallel_model import ParallelModel
from trainer_ext.runtime.rng import RngTracker
from trainer_ext.training.data.dataloader import ReplicaLoader
from trainer_ext.training.optimizers.bucketed_step import turns_of
from trainer_ext.training.optimizers.fitting import SharedGradScaler, fit_optimizer
from trainer_ext.training.state import StepState
from trainer_ext.upstream.processes import mark_as_prepared

PADDING = -100  # what the upstream evaluation loop pads predictions with


class ReplicaAccelerator(Accelerator):
    topology: Topology
    rng_tracker: RngTracker
    get_parallel: Callable[[], ParallelModel]
    place_model: Callable[[nn.Module, bool], bool]  # returns whether the layout now places that model
    step_state: StepState

    @classmethod
    def adopt(
        cls,
        upstream: Accelerator,
        patches: Patches,
        topology: Topology,
        get_parallel: Callable[[], ParallelModel],
        place_model: Callable[[nn.Module, bool], bool],
    ) -> Self:
        """`Trainer` builds its accelerator with no way to choose the class."""
        patches.set(upstream, "__class__", cls, "its processes are the replicas")
        assert isinstance(upstream, cls)
        upstream.topology = topology
        upstream.rng_tracker = RngTracker(topology)
        upstream.get_parallel = get_parallel
        upstream.step_state = StepState()
        upstream.place_model = place_model
        if upstream.mixed_precision == "fp16":
            upstream.native_amp = True  # accelerate would quietly run fp32 on a CPU
            upstream.scaler = SharedGradScaler(topology)
        return upstream

    @property
    def num_processes(self) -> int:
        return self._replicas.size

    @property
    def process_index(self) -> int:
        return self._replicas.rank

    @property
    def is_main_process(self) -> bool:
        return self.topology.rank == 0 or self.step_state.writes_own_files

    @property
    def is_last_process(self) -> bool:
        """Like `is_main_process`, it holds on one rank."""
        return self.topology.rank == self.topology.world.size - 1

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        view = object.__new__(PartialState)  # its constructor would share the ranks' state
        vars(view).update(vars(PartialState()), num_processes=self.num_processes, process_index=self.process_index)
        with view.split_between_processes(inputs, apply_padding) as share:
            yield share

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Adds autocast, and never DistributedDataParallel. With `evaluation_mode`, a second model is split too."""
        if self.place_model(model, evaluation_mode):
            device_placement = False
        model = super().prepare_model(model, device_placement, evaluation_mode=True)
        mark_as_prepared(model)
        return model

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        parallel = self.get_parallel()
        fit_optimizer(optimizer, parallel.placements, parallel.plan.options.offloaded)
        return super().prepare_optimizer(optimizer, False if turns_of(optimizer) else device_placement)

    def prepare_data_loader(self, data_loader: Iterable[Any], *_: Any, **__: Any) -> ReplicaLoader:
        if isinstance(data_loader, ReplicaLoader):
            return data_loader
        return ReplicaLoader(data_loader, self, self.step_state, self.rng_tracker)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Of a split model, this is collective, and gives every rank whole tensors in host memory."""
        is_part = self.topology.layout.splits_model and model in set(self.get_parallel().model.modules())
        if not (is_part or is_split(model)):
            return super().get_state_dict(model, unwrap)
        Lockstep.of(self.topology).meet("calls get_state_dict")
        return full_state_dict(model, self.get_parallel())

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.step_state.backward is not None and not self.has_lomo_optimizer:
            self.step_state.backward(loss if self.scaler is None else self.scaler.scale(loss), **kwargs)
        elif self.topology.layout.is_plain:
            super().backward(loss, **kwargs)
        else:
            raise Refusal("Outside training_step, gradients would not be summed over the ranks. Run backward there.")

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        placements = self.get_parallel().placements
        if self.topology.layout.is_plain:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        given = {parameters} if isinstance(parameters, Tensor) else set(parameters)
        as_gathered = set()
        if self.step_state.complete_gradients is not None:  # after which sharding has swapped the parameters
            as_gathered = {placement for placement in placements.parameters if placement.tensor in given}
            self.step_state.complete_gradients()
        self.unscale_gradients()
        chosen = [each for each in placements.parameters if each.tensor in given or each in as_gathered]
        norm = gradient_sync.gradient_norm(placements, chosen, float(norm_type))
        if max_norm != torch.inf:
            gradient_sync.clip_gradients(chosen, max_norm, norm)
        return norm

    def gather(self, tensor: Any) -> Any:
        """Every replica's tensor, joined along dim 0. Sizes may differ, and a padding batch's is left out."""
        return recursively_apply(self._gather_one, tensor, error_on_other_type=True)

    def gather_object(self, object: Any) -> Any:
        """As `accelerate.utils.gather_object`: the replicas' lists, joined."""
        parts = self._replicas.all_gather_object(object)[: self._num_real]
        return object if self._replicas.size == 1 else [item for part in parts for item in part]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """A short batch's loss comes repeated for a full one, and is cut. What has an entry for each token is not."""
        info = self.step_state.batch
        length, batch_size = (info.short_length, info.batch_size) if info else (None, None)
        leaves = tree_leaves(input_data)
        if use_gather_object or not all(isinstance(leaf, Tensor) for leaf in leaves):
            return self.gather_object(input_data[:length] if length else input_data)
        has_entry_for_each_row = all(leaf.shape[:1] == (batch_size,) for leaf in leaves)
        if has_entry_for_each_row:
            input_data = recursively_apply(lambda tensor: tensor[:length], input_data)
        return self.gather(input_data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduce_one(own: Tensor) -> Tensor:
            terms = self._gather_one(own.detach()[None])
            if reduction == "max":
                return terms.amax(0)
            total = terms.sum(0, dtype=terms.dtype)
            total = total / len(terms) if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return tensor if reduction == "none" else recursively_apply(reduce_one, tensor, error_on_other_type=True)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad_one(own: Tensor) -> Tensor:
            if not -own.ndim <= dim < own.ndim:
                return own
            shape = list(own.shape)
            shape[dim] = int(self._shapes(own)[:, dim].max()) - own.shape[dim]
            padding = own.new_full(shape, pad_index)
            return torch.cat([padding, own] if pad_first else [own, padding], dim)

        # Gathering pads too, and by then preprocess_logits_for_metrics has seen what one process would.
        if self.step_state.is_collecting or self._replicas.size == 1:
            return tensor
        return recursively_apply(pad_one, tensor, error_on_other_type=True)

    @property
    def _replicas(self) -> Group:
        """A pipeline stage that runs the loss on placeholders may stop early, so it must join no collective."""
        return Group() if self.step_state.is_local or results_are_discarded() else self.topology.batch

    @property
    def _num_real(self) -> int:
        return self.step_state.batch.num_real if self.step_state.batch else self._replicas.size

    def _shapes(self, tensor: Tensor) -> Tensor:
        return self._replicas.all_gather(torch.tensor([tensor.shape], device=self.device)).wait().cpu()

    def _gather_one(self, tensor: Tensor) -> Tensor:
        if self._replicas.size == 1:
            return tensor
        tensor = torch.atleast_1d(tensor.detach())
        shapes = self._shapes(tensor)
        padded = tensor.new_full(shapes.amax(0).tolist(), PADDING if tensor.dtype.is_signed else 0)
        padded[tuple(map(slice, tensor.shape))] = tensor
        blocks = self._replicas.all_gather(padded[None].to(self.device)).wait()
        return torch.cat(
            [block[:rows] for block, rows in zip(blocks, shapes[: self._num_real, 0].tolist(), strict=False)]
        )
