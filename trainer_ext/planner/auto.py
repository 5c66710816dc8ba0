"""`auto_parallel=True`: plans for the machine at hand as a trainer is built, and writes the choice into `args`."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim
from transformers import Trainer

from strategies.costs import Device
from strategies.mesh.collectives import Group
from strategies.mesh.layout import Layout
from strategies.refusal import Refusal, refuse
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.unsupported import refused_fields
from trainer_ext.model.fast_paths.token_shortcuts import wants_to_skip
from trainer_ext.model.planning.plan import plan_model
from trainer_ext.planner.calibration import calibrate
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.methods import ASSUMED_COMPLETION, method_of
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.report import duration, in_words, limit_notes, method_notes, why_nothing_fits
from trainer_ext.planner.savings import offers
from trainer_ext.planner.search import Estimate, Search
from trainer_ext.planner.usage import AUTOCAST, Setting
from trainer_ext.runtime.logs import report
from trainer_ext.runtime.rng import RngState
from trainer_ext.training.optimizers.fitting import suits_cut_weights
from trainer_ext.training.overrides import UserOverrides
from trainer_ext.upstream import activation_checkpointing
from trainer_ext.upstream.trl_rules import TrlRules

_NUM_SAMPLED_ROWS = 256
_ASSUMED_LENGTH = 2048
# For each axis: the setting that asks for it, and the smallest layout that uses it.
_TRIALS = {
    "sharding": ("sharding", Layout(sharding=2)),
    "tensor": ("tensor_parallel_degree", Layout(tensor=2)),
    "context": ("context_parallel_degree", Layout(context=2)),
    "expert": ("expert_parallel_degree", Layout(data=2, expert=2)),
    "pipeline": ("pipeline_parallel_degree", Layout(pipeline=2)),
}
_BY_HAND = "To choose by hand, leave auto_parallel out and set the degrees."


def choose_layout(trainer: Trainer, inputs: Mapping[str, Any], styles: Mapping[str, str] | None) -> None:
    """Collective. `inputs` are the trainer's own arguments, which it hasn't stored yet."""
    args: Any = trainer.args
    world = Group(dist.group.WORLD if args.world_size > 1 else None)
    rng_states = RngState.capture(args.device)
    ParallelOptions.of(args).resolve(args.world_size, other_problems=refused_fields(args, args.world_size))
    model = trainer.model
    if model is None and inputs.get("model_init") is not None:
        trainer.model_init = inputs["model_init"]
        model = trainer.call_model_init()
    if model is None:
        raise Refusal("auto_parallel=True plans for a model. Pass `model` or `model_init` to the trainer.")
    device = calibrate(args.device, AUTOCAST.get(args.mixed_precision))

    # Rank 0 chooses. Whatever it raises must reach the other ranks, which wait for its choice.
    outcome: tuple[dict[str, Any], str] | Exception | None = None
    bug = None
    if world.rank == 0:
        try:
            outcome = _Chooser(trainer, model, inputs, styles, device).choose()
        except Refusal as refusal:
            outcome = Refusal(f"{refusal} {_BY_HAND}")
        except Exception as error:
            bug = error
            outcome = RuntimeError(f"The planner failed on rank 0 with {error!r}. {_BY_HAND}")
    outcome = world.broadcast_object(outcome, 0)
    rng_states.restore(args.device)
    if isinstance(outcome, Exception):
        raise bug or outcome
    assert outcome is not None
    settings, reason = outcome
    # With the choice in them, the arguments are plain ones. Planning again would multiply the accumulation again.
    vars(args).update(settings, auto_parallel=False, gradient_checkpointing=settings["activation_checkpointing"])
    if world.rank == 0:
        report(reason)


class _Chooser:
    def __init__(
        self,
        trainer: Trainer,
        model: nn.Module,
        inputs: Mapping[str, Any],
        styles: Mapping[str, str] | None,
        device: Device,
    ):
        self.model = model
        self.styles = styles
        self.args: Any = trainer.args
        args = self.args
        self.options = ParallelOptions.of(trainer.args)
        self.optimizer = _optimizer_class(args, model, inputs)
        self.overrides = UserOverrides.of(trainer, inputs.get("compute_loss_func"))
        dataset = inputs.get("train_dataset")
        rows = _sample_texts(dataset)
        lengths = _online_lengths(trainer, dataset) or _read_lengths(rows, args, model)
        seq_len, has_masks, self.length_source = lengths
        setting = Setting(
            seq_len,
            device.is_gpu,
            AUTOCAST.get(args.mixed_precision),
            has_masks,
            self.overrides.has_own_loss or args.label_smoothing_factor != 0,
            num_optimizer_states=0 if args.optim == "sgd" and self.optimizer is optim.SGD else 2,
            has_8bit_state="8bit" in args.optim or "8bit" in self.optimizer.__name__,
            real_share=_real_share(rows) if wants_to_skip(self.options.skip_padding, self.overrides.reader) else 1,
            method=method_of(trainer, model, inputs, device),
        )
        self.profile = Profile(model, setting, styles)
        self.given = self.options.given() | {"per_device_train_batch_size": args.per_device_train_batch_size}
        if args.activation_checkpointing is not None:
            self.given["activation_checkpointing"] = args.activation_checkpointing
        self.rank_batch = args.per_device_train_batch_size * args.gradient_accumulation_steps
        batch = self.rank_batch * args.world_size
        needs_tensor = styles is not None
        self.search = Search(self.profile, device, args.world_size, batch, self.given, needs_tensor=needs_tensor)
        self._verdicts: dict[str, str | None] = {}

    def choose(self) -> tuple[dict[str, Any], str]:
        self._note_limits()
        self.profile.check_expert_degree(self.given.get("expert_parallel_degree", 1))
        # A pipeline refuses a loss that calls the model twice, and a split by token one that reads hidden states.
        # Only a step would show that, so for a user's loss these two are the last resort.
        cautious = dataclasses.replace(self.search, ruled_out=frozenset({"pipeline", "sequence"}))
        best = (self.overrides.has_own_loss and self._best(cautious)) or self._best(self.search)
        if not best:
            raise why_nothing_fits(self.search, lambda size: self.rank_batch * size, offers(self.search))
        return best[0].choice.arguments, self._reason(best)

    def _best(self, search: Search) -> list[Estimate]:
        """Trying an axis may cost a forward pass, so only those that a favourite uses are tried."""
        while True:
            best = search.best(2)
            used = [axis for axis in _TRIALS if any(_uses(each.choice, axis) for each in best)]
            problems = {axis: problem for axis in used if (problem := self._problem_with(axis))}
            refuse(problem for axis, problem in problems.items() if axis in self.profile.limits)  # the user set it
            if not problems:
                return best
            self.profile.limits |= problems

    def _note_limits(self) -> None:
        config = self.profile.config
        limits = self.profile.limits
        for name, axes in (
            ("output_hidden_states", ("sequence", "context")),
            ("output_attentions", ("tensor", "context")),
            ("output_router_logits", ("context",)),
        ):
            if getattr(config, name, False):
                limits |= dict.fromkeys(axes, f"the model's configuration sets {name}")
        if activation_checkpointing.is_on(self.profile.core):
            self.given["activation_checkpointing"] = True
        elif not (self.profile.is_traced and getattr(self.profile.core, "supports_gradient_checkpointing", False)):
            self.given.setdefault("activation_checkpointing", False)

    def _problem_with(self, axis: str) -> str | None:
        if axis not in self._verdicts:
            try:
                self._try(axis)
                self._verdicts[axis] = None
            except Refusal as refusal:
                self._verdicts[axis] = str(refusal)
        return self._verdicts[axis]

    def _try(self, axis: str) -> None:
        """The trainer's own checks, for this axis alone."""
        name, layout = _TRIALS[axis]
        args = copy.copy(self.args)
        options = ParallelOptions(**{name: "stage3" if axis == "sharding" else 2})  # type: ignore[arg-type]
        vars(args).update(vars(options))
        options.resolve(2)
        problems = refused_fields(args, 2)
        if axis == "pipeline":
            problems += self.overrides.problems(layout)
        elif not suits_cut_weights(self.optimizer) and (
            axis in ("sharding", "expert") or (axis == "tensor" and self.profile.is_traced)
        ):
            problems.append(f"{self.optimizer.__name__} may need whole matrices.")
        styles = self.styles if axis == "tensor" else None
        plan_model(
            self.model, options, layout, styles, problems, may_refuse=lambda _: True
        )  # we offer layouts ourselves

    def _reason(self, best: list[Estimate]) -> str:
        choice, memory, timing = best[0]
        search = self.search
        lines = [
            f"auto_parallel chose {in_words(choice)}, and {choice.num_micro_batches} micro-batches a step, "
            f"which keeps the global batch at {search.global_batch}.",
            f"Of the layouts that fit, it is predicted to be the fastest on this {search.device.name}: "
            f"{duration(timing.seconds)} a step, with {memory.total / GIB:.3g} of {search.memory_limit / GIB:.3g} GiB.",
            *(f"Next is {in_words(other.choice)}, at {duration(other.timing.seconds)}." for other in best[1:]),
            *[f"It planned for {self.profile.setting.seq_len} tokens a row, {self.length_source}."]
            * self.profile.is_traced,
            *method_notes(self.profile.setting.method),
            *limit_notes(self.profile),
        ]
        if self.overrides.has_own_loss and choice.layout.pipeline == 1 and self.args.world_size > 1:
            lines.append("With your own loss, a pipeline or sequence parallelism is chosen only if nothing else fits.")
        return "\n  ".join(lines)


def _uses(choice: Choice, axis: str) -> bool:
    return (choice.num_shards if axis == "sharding" else getattr(choice.layout, axis)) > 1


def _optimizer_class(args: Any, model: Any, inputs: Mapping[str, Any]) -> type:
    if (built := (inputs.get("optimizers") or (None,))[0]) is not None:
        return type(built)
    return (inputs.get("optimizer_cls_and_kwargs") or Trainer.get_optimizer_cls_and_kwargs(args, model))[0]


def _online_lengths(trainer: Any, dataset: Any) -> tuple[int, bool, str] | None:
    """As `_read_lengths`, for a trainer that generates. Its rows are a prompt and a completion."""
    trl = TrlRules(trainer)
    if not trl.is_online:
        return None
    completion = trainer.args.max_completion_length or ASSUMED_COMPLETION
    if not hasattr(dataset, "__len__") or not len(dataset) or "prompt" not in dataset[0]:
        return _ASSUMED_LENGTH // 2 + completion, True, "a guess at a prompt, and max_completion_length"
    count = min(len(dataset), _NUM_SAMPLED_ROWS)
    prompt = max(trl.count_tokens(dataset[index * len(dataset) // count]["prompt"]) for index in range(count))
    return prompt + completion, True, f"the longest of {count} prompts, and max_completion_length"


def _sample_texts(dataset: Any) -> list[Any]:
    """Some rows, if they have token ids. A stream is never read: it may not give its rows twice."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset) or not len(dataset):
        return []
    count = min(len(dataset), _NUM_SAMPLED_ROWS)
    rows = [dataset[index * len(dataset) // count] for index in range(count if _is_text(dataset[0]) else 1)]
    return rows if all(map(_is_text, rows)) else []


def _real_share(rows: list[Any]) -> float:
    """Of the slots that the rows would fill if all were padded to the longest."""
    num_real = sum(map(_count_real_tokens, rows))
    return num_real / len(rows) / max(len(row["input_ids"]) for row in rows) if num_real else 1.0


def _read_lengths(rows: list[Any], args: Any, model: nn.Module) -> tuple[int, bool, str]:
    """The tokens in a row, whether batches need masks, and how that is known."""
    if rows:
        lengths = {len(row["input_ids"]) for row in rows}
        is_padded = len(lengths) > 1 and args.per_device_train_batch_size > 1
        has_masks = is_padded or any("position_ids" in row or 0 in row.get("attention_mask", ()) for row in rows)
        return max(lengths), has_masks, f"the longest of {len(rows)} rows"
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        return 1, False, "as its input is not text"
    if length := getattr(args, "max_length", None):
        return length, True, "from max_length"
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or _ASSUMED_LENGTH
    return min(limit, _ASSUMED_LENGTH), True, "a guess, as the data has no input_ids to look at"


def _count_real_tokens(row: Mapping[str, Any]) -> int:
    mask = row.get("attention_mask")
    return len(row["input_ids"]) if mask is None else int(torch.as_tensor(mask).count_nonzero())


def _is_text(row: object) -> bool:
    return isinstance(row, Mapping) and "input_ids" in row
