"""Decides which work a training step may leave out, from the model and from what the user's code can see."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from strategies import compat
from strategies.layers.rotary import FusedRotary
from strategies.modules.outline import all_modules
from strategies.modules.patches import Patches
from strategies.modules.second_derivatives import refuse_second_derivatives
from strategies.modules.stack import ModelStructure
from strategies.offload.activations import ActivationOffload
from strategies.ops.attention import has_varlen_attention
from strategies.ops.cross_entropy import has_fused_loss
from strategies.ops.matmul import has_wide_products
from strategies.refusal import Refusal
from strategies.strategy import SplitModel
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.fast_paths.fused_loss import FusedLoss
from trainer_ext.model.fast_paths.liger import make_room_for_liger
from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.model.fast_paths.token_counts import TokenCounts
from trainer_ext.model.fast_paths.token_shortcuts import TokenShortcuts
from trainer_ext.model.fast_paths.token_trial import TokenVerdict, try_token_map
from trainer_ext.model.fast_paths.user_code import UserCode
from trainer_ext.model.fast_paths.whole_regions import WholeRegions
from trainer_ext.model.quantization import quantized_layers
from trainer_ext.upstream.processes import forward_below_autocast

_PLAIN_TRAINS = (nn.Module.train, PreTrainedModel.train)  # they only set flags


def autocast_dtype(args: TrainingArguments) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision)


def judge_tokens(structure: ModelStructure, options: ParallelOptions, args: TrainingArguments) -> TokenVerdict:
    """Before the model is split."""
    verdict = try_token_map(structure, args.device if args.use_liger_kernel else torch.device("cpu"))
    if any(packing.threshold for packing in quantized_layers(structure.model).values()):
        verdict = verdict.without_layers("its 8-bit layers look for outliers among all tokens")
    for name, reason in (("skip_padding", verdict.layers), ("share_prefixes", verdict.prefixes)):
        if getattr(options, name) and reason:
            raise Refusal(
                f"{name}=True cannot keep the result of {type(structure.core).__name__}: {reason}. Leave it out."
            )
    return verdict


def _train_if_need_be(model: nn.Module, mode: bool = True) -> nn.Module:
    """`Trainer` calls `model.train()` for each micro-batch. Reading the flags costs far less than setting them."""
    return model if mode is True and _is_all_training(model) else type(model).train(model, mode)


def _is_all_training(model: nn.Module) -> bool:
    """And whether `train` would do nothing but say so again."""
    for module in all_modules(model):
        has_own_train = type(module).train not in _PLAIN_TRAINS or ("train" in vars(module) and module is not model)
        if has_own_train or not module.training:
            return False
    return True


class FastPaths:
    def __init__(
        self,
        split: SplitModel,
        verdict: TokenVerdict,
        code: UserCode,
        regions: WholeRegions,
        options: ParallelOptions,
        is_sharded: bool,
        args: TrainingArguments,
    ) -> None:
        self.split = split
        self.code = code
        self.regions = regions
        self.is_sharded = is_sharded
        self.tokens = TokenShortcuts(split.structure, split.state.tokens, verdict, code, options)
        self.counts = TokenCounts(split.structure, self.tokens.mapper, split.placements.topology)
        self.loss = FusedLoss(split, code, self.tokens.mapper)
        self.rotary = FusedRotary([] if args.torch_compile or args.use_liger_kernel else split.structure.layers)
        offloads = "activations" in options.offloaded
        self.offload = ActivationOffload(split.structure, split.placements.topology.device) if offloads else None
        self._has_own_loss = self._has_code_within_step = False
        self._reader = Reader.USERS_CODE
        self._prepare_liger = make_room_for_liger(split, args) if args.use_liger_kernel else lambda: None
        dtype = autocast_dtype(args) or next(split.structure.model.parameters()).dtype
        for passes in (has_wide_products, has_fused_loss, has_varlen_attention):  # not in the middle of a step
            passes(split.placements.topology.device, dtype)

    def reader_for(self, trainers: Reader) -> Reader:
        """A trainer that takes the model's loss reads what that loss reads, and the user may have replaced it."""
        if trainers is not Reader.MODELS_LOSS or self.tokens.verdict.loss or self.tokens.mapper.is_classifier:
            return trainers
        forward = forward_below_autocast(self.split.structure.core)
        is_upstreams = self.loss.is_upstreams and forward.__module__.startswith("transformers.")
        return trainers if is_upstreams else Reader.USERS_CODE

    def agree(self) -> None:
        """Has all ranks follow the user's code on any of them. Collective."""
        if self.regions.strategies:  # replicas alone may each do as they like
            world = self.split.placements.topology.cpu_world
            self.code.refresh()
            self.code.agree(world)
            self.regions.update(world)

    def begin_training(self, reader: Reader) -> None:
        self._prepare_liger()
        self.code.refresh()
        self.tokens.require_sharing(self.reader_for(reader), self.split.placements.topology.cpu_world)
        self.counts.start_clock()

    def begin_step(self, has_own_loss: bool, has_code_within_step: bool, reader: Reader) -> None:
        """`has_code_within_step`: the user's code runs between micro-batches, and may change the model or a weight."""
        self._has_own_loss = has_own_loss
        self._reader = reader
        self.counts.begin_step()
        self._has_code_within_step = has_code_within_step
        if not has_code_within_step:  # or each micro-batch does it
            self._choose()

    def _choose(self) -> None:
        split = self.split
        gradients = split.state.gradients
        self.code.refresh()
        split.dropouts.refresh()
        # A user's loss may ask autograd for a weight's gradient, and a hook expects to see it.
        may_stay_out = gradients.may_defer or (gradients.is_fused and not self._has_own_loss)
        weights = [placement.tensor for placement in split.placements.parameters]
        gradients.stays_out_of_graphs = may_stay_out and not compat.any_has_gradient_hooks(weights)
        # A user's code may write to `.data`, which leaves no trace. And a kept weight would undo sharding's saving.
        split.state.has_user_code = self.code.is_present
        split.state.casts.keeps_inputs = not self.code.is_present
        split.state.casts.keeps_weights = not self.code.is_present and not self.is_sharded
        self.regions.update(None)

    def finish_step(self) -> None:
        state = self.split.state
        state.gradients.stays_out_of_graphs = state.casts.keeps_inputs = state.casts.keeps_weights = False
        state.casts.clear()

    @contextlib.contextmanager
    def evaluating(self, reader: Reader, returns_outputs: bool) -> Iterator[None]:
        """Around a prediction step."""
        self.code.refresh()
        with self._our_layers(), self.tokens.active(self.reader_for(reader), returns_outputs=returns_outputs):
            yield

    def scoring(self, reader: Reader) -> contextlib.AbstractContextManager[None]:
        """Around what a trainer does ahead of a pipeline's step, such as scoring the texts that it has generated."""
        self.code.refresh()
        return self.tokens.active(reader)

    @contextlib.contextmanager
    def _our_layers(self) -> Iterator[None]:
        # A patched function that the model's rotary embedding calls shows as a change to its attention's class.
        rotary = contextlib.nullcontext() if self.code.changes_classes else self.rotary.active()
        with self.split.patches.applied(except_on=self.code.modules), rotary:
            yield

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Around a training step's forward and backward."""
        structure = self.split.structure
        casts = self.split.state.casts
        if self._has_code_within_step:
            self._choose()
        with self._our_layers(), Patches() as patches, contextlib.ExitStack() as stack:
            if "train" not in vars(structure.model):
                train = functools.partial(_train_if_need_be, structure.model)
                patches.set(structure.model, "train", train, "it is in training mode already")
            if (self._has_own_loss or self.code.is_present) and (self.is_sharded or self.regions.strategies):
                refuse_second_derivatives(structure.layers, patches)
            self.regions.is_settled = not self._has_code_within_step
            stack.callback(setattr, self.regions, "is_settled", False)
            reader = self.reader_for(self._reader)  # before our loss takes the place of the model's
            stack.enter_context(self.loss.active())
            stack.enter_context(self.tokens.active(reader, describes_masks=not self.split.dropouts.are_in_attention))
            stack.enter_context(self.counts.counting())
            if self.offload is not None:
                stack.enter_context(self.offload.active())
            for module in {structure.model, structure.base} if self._has_code_within_step else ():
                patches.keep(module.register_forward_pre_hook(lambda *_: casts.clear()), "weights are cast anew")
            yield
