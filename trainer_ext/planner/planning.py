"""`plan`: ranks the layouts for a model and a described cluster, without needing that cluster."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.training_args import OptimizerNames

from strategies.costs import Device
from strategies.mesh.layout import Layout
from strategies.ops.quantized import KINDS
from strategies.refusal import refuse
from strategies.trials.harness import run_trial
from trainer_ext.config.options import PLANNED, ParallelOptions
from trainer_ext.model.planning.plan import plan_model
from trainer_ext.planner.calibration import calibrate
from trainer_ext.planner.devices import GIB, adjusted, find_device
from trainer_ext.planner.methods import generation_by, method_named
from trainer_ext.planner.models import ModelSource, adapt, build, count_parameters, quantize, read_config, shrink
from trainer_ext.planner.offload import host_bytes
from trainer_ext.planner.profile import Profile, first_sentence
from trainer_ext.planner.report import Plan, Plans, limit_notes, method_notes, why_nothing_fits
from trainer_ext.planner.savings import offers
from trainer_ext.planner.search import MIN_CONTEXT_TOKENS, Search
from trainer_ext.planner.usage import AUTOCAST, Setting
from trainer_ext.runtime.launcher import launch

DTYPES = {"fp32": torch.float32} | AUTOCAST
_ADAMWS = [name.value for name in OptimizerNames if "adamw" in name.value and "4bit" not in name.value]
_EXAMPLES = {"sft": "sequences", "dpo": "pairs of sequences", "grpo": "prompts with completions"}
_SETTING_OF = {
    "tensor": "tensor_parallel_degree",
    "sequence": "sequence_parallel",
    "context": "context_parallel_degree",
    "expert": "expert_parallel_degree",
    "pipeline": "pipeline_parallel_degree",
}


def plan(
    model: ModelSource,
    *,
    world_size: int,
    seq_len: int,
    global_batch: int,
    method: str = "sft",
    engine: str | None = None,
    completion_len: int | None = None,
    vllm_gpu_memory_utilization: float | None = None,
    device: str | Device = "h100",
    memory_gb: float | None = None,
    ranks_per_node: int | None = None,
    network_gbps: float | None = None,
    precision: str | None = None,
    weights: str | None = None,
    quantization: str | None = None,
    optim: str | None = None,
    padded: bool = False,
    mean_len: int | None = None,
    lora_rank: int | None = None,
    lora_target_modules: Sequence[str] = (),
    freeze: Sequence[str] = (),
    top: int = 5,
    **given: Any,
) -> Plans:
    """The `top` layouts that fit, fastest first. Raises a `ValueError` that says by how much, if none does.

    Args:
        model: A name, a folder or a configuration, of which only that is read; or a model, planned as it is.
        world_size: The number of ranks.
        seq_len: The tokens in a sequence. For GRPO, a prompt with its completion.
        global_batch: The sequences in an optimizer step. For DPO, the pairs.
        method: `sft`, `dpo` or `grpo`. The last two count a reference model, which LoRA makes unnecessary.
        engine: What generates for GRPO: `model` (the default, as it is split), `continuous_batching`, `vllm_colocate`,
            `vllm_sleep` (colocated, with sleep mode) or `vllm_server`, which is priced as one device. Every completion
            counts at full length. These formulas have not been compared with a GPU.
        completion_len: The tokens of a row that are generated, by default half of them.
        vllm_gpu_memory_utilization: The share of the device that a colocated engine takes.
        device: `h100`, `h200`, `a100-40g`, `a100-80g`, `cpu`, or `local` to measure this machine.
        memory_gb: A rank's memory in GiB. 90% is used; the rest is for the driver, NCCL and fragmentation.
        ranks_per_node: The ranks that share the fast link, by default 8.
        network_gbps: Each rank's gigabits a second between nodes.
        precision: Of the computation: `bf16` (the default on a GPU), `fp16` or `fp32`.
        weights: The dtype of the loaded model. By default `fp32`, but as stored for LoRA's base in bf16.
        quantization: Of LoRA's base: `nf4`, `fp4` or `int8`.
        optim: One of `Trainer`'s names for AdamW, such as `adamw_bnb_8bit`.
        padded: Batches are padded or packed. A model that needs a full mask then keeps one in each layer.
        mean_len: The real tokens in a padded row, on average. Memory is still planned for full rows.
        lora_rank: Train LoRA adapters of this rank on frozen weights.
        lora_target_modules: The layers to adapt, by default all linear ones.
        freeze: Freeze the parameters whose names contain one of these.
        top: How many layouts to return. They differ in a degree or in the sharding stage.
        **given: Any of a plan's `arguments`, such as `sharding` or `offload`, which all plans then keep.
    """
    counts = {"world_size": world_size, "seq_len": seq_len, "global_batch": global_batch, "top": top}
    refuse(
        _number_problems(counts | {"ranks_per_node": ranks_per_node, "lora_rank": lora_rank}, int)
        + _number_problems({"mean_len": mean_len}, int)
        + _generation_problems(method, engine, completion_len, vllm_gpu_memory_utilization, seq_len)
        + _number_problems({"memory_gb": memory_gb, "network_gbps": network_gbps}, int | float)
        + [
            f"{name!r} is not one of {', '.join(DTYPES)}."
            for name in (precision, weights)
            if name not in (None, *DTYPES)
        ]
        + [f"quantization={quantization!r} is not one of nf4, fp4, int8."] * (quantization not in (None, *KINDS))
        + ["A quantized model is frozen. Give a lora_rank, or leave quantization out."]
        * bool(quantization and not lora_rank)
        + [f"optim={optim!r} cannot be priced. Give one of Trainer's names for AdamW, such as adamw_bnb_8bit."]
        * (optim not in (None, *_ADAMWS))
    )
    if mean_len is not None and mean_len > seq_len:
        raise ValueError(f"mean_len={mean_len} is more than seq_len={seq_len}, which is the length of a padded row.")
    given = _read_given(given, world_size)
    if isinstance(device, str):
        device = _measure_here(precision) if device == "local" else find_device(device)
    device = adjusted(device, memory_gb, ranks_per_node, network_gbps)
    precision = precision or ("bf16" if device.is_gpu else "fp32")

    if isinstance(model, nn.Module) and (lora_rank or lora_target_modules or freeze or weights not in (None, "fp32")):
        raise ValueError("A model is planned as it is. Adapt, freeze or cast it first, or give its name instead.")
    autocast = AUTOCAST.get(precision)
    setting = Setting(
        seq_len,
        device.is_gpu,
        autocast,
        has_masks=padded or mean_len is not None,
        has_8bit_state="8bit" in (optim or ""),
        real_share=(mean_len or seq_len) / seq_len,
    )

    def profiled(kind: str | None) -> Profile:
        built = model
        if not isinstance(built, nn.Module):
            config = read_config(built)
            # As the recipes load a frozen base.
            is_half = lora_rank and precision == "bf16" and config.dtype in AUTOCAST.values()
            with torch.device("meta"):
                built = build(config, DTYPES[weights or ("bf16" if is_half else "fp32")])
                built = quantize(adapt(built, lora_rank, lora_target_modules, freeze), kind)
        generation = None
        if method == "grpo":
            num_new_tokens = completion_len or seq_len // 2
            share = vllm_gpu_memory_utilization
            generation = generation_by(engine or "model", num_new_tokens, built, autocast, device, share)
        added = method_named(method, built, generation)
        profile = Profile(built, dataclasses.replace(setting, method=added, has_own_loss=added.has_fused_head))
        may_cut_rows = seq_len >= 2 * MIN_CONTEXT_TOKENS or "context_parallel_degree" in given
        for axis in ("pipeline", *["context"] * may_cut_rows):
            if axis not in profile.limits and (problem := _problem_with(axis, profile)):
                profile.limits[axis] = problem
        return profile

    profile = profiled(quantization)
    refuse(
        f"{name}={given[name]} cannot be planned: {profile.limits[axis]}."
        for axis, name in _SETTING_OF.items()
        if axis in profile.limits and given.get(name, 0) > (axis != "sequence")
    )
    profile.check_expert_degree(given.get("expert_parallel_degree", 1))
    search = Search(profile, device, world_size, global_batch, given)
    best = search.best(top)
    if not best:
        may_quantize = lora_rank and not quantization
        raise why_nothing_fits(search, lambda size: global_batch, offers(search, profiled if may_quantize else None))

    num_parameters, num_trained = count_parameters(profile.model)
    trained = f", {_count(num_trained)} trained" * (num_trained < num_parameters)
    title = (
        f"{type(profile.core).__name__} ({_count(num_parameters)} parameters{trained}) on "
        f"{world_size} x {device.name}, {global_batch} {_EXAMPLES[method]} of {seq_len} tokens a step, in {precision}"
    )
    notes = [f"These are predictions. Memory is the fullest rank's, of {search.memory_limit / GIB:.3g} GiB usable."]
    if seq_len > (limit := getattr(profile.config, "max_position_embeddings", None) or seq_len):
        notes.append(f"The model's configuration allows {limit} tokens in a sequence, and this plan has more.")
    if (first := best[0].choice).offload:
        on_host = host_bytes(profile.chunks_of(first), first, profile.setting) / GIB
        notes.append(f"With the first layout, a rank keeps about {on_host:.3g} GiB in host memory.")
    others: dict[str, Any] = ({precision: True} if autocast else {}) | ({"optim": optim} if optim else {})
    if given["hybrid_parallel_topo_order"] != Layout.order:
        others["hybrid_parallel_topo_order"] = given["hybrid_parallel_topo_order"]
    stage3 = search.plain_stage3() if world_size > 1 else None
    if stage3 is None and world_size > 1:
        notes.append(f"Plain stage 3 has no row, as {world_size} replicas cannot share this batch evenly.")
    notes += method_notes(profile.setting.method) + limit_notes(profile)
    plans = [Plan.of(estimate, others) for estimate in best]
    return Plans(plans, title, notes, stage3 and Plan.of(stage3, others), search.memory_limit / GIB)


def _read_given(given: dict[str, Any], world_size: int) -> dict[str, Any]:
    others = {name: given.pop(name, None) for name in ("per_device_train_batch_size", "activation_checkpointing")}
    keepable = [name for name in (*PLANNED, "offload") if name != "pipeline_layers"]
    if unknown := set(given) - set(keepable):
        known = ", ".join([*keepable, *others])
        raise ValueError(f"plan cannot be given {', '.join(sorted(unknown))}. Of the arguments, it can keep {known}.")
    refuse(_number_problems({"per_device_train_batch_size": others["per_device_train_batch_size"]}, int))
    options = ParallelOptions(auto_parallel=True, **given)
    options.resolve(world_size)
    return options.given() | {name: value for name, value in others.items() if value is not None}


def _generation_problems(
    method: str, engine: str | None, completion_len: int | None, vllm_share: float | None, seq_len: int
) -> list[str]:
    if problems := _number_problems({"completion_len": completion_len, "seq_len": seq_len}, int):
        return problems
    applies = {
        "engine and completion_len are for method='grpo'.": method != "grpo" and (engine or completion_len),
        f"completion_len={completion_len} leaves no prompt in seq_len={seq_len}.": (completion_len or 0) >= seq_len,
        "vllm_gpu_memory_utilization is a share from 0 to 1, for engine='vllm_colocate' or 'vllm_sleep'.": (
            vllm_share is not None and not (engine in ("vllm_colocate", "vllm_sleep") and 0 < vllm_share <= 1)
        ),
    }
    return [problem for problem, does_apply in applies.items() if does_apply]


def _problem_with(axis: str, profile: Profile) -> str | None:
    """The trainer's own trial, on a small model of the same family."""
    layout = dataclasses.replace(Layout(), **{axis: 2})  # type: ignore[arg-type]

    def plan_small_model() -> None:
        small = build(shrink(profile.config, num_layers=2, vocab_size=64))  # type: ignore[arg-type]
        plan_model(small, ParallelOptions(virtual_pp_degree=1), layout, may_refuse=lambda _: True)

    failure = run_trial(plan_small_model)
    return None if failure is None else first_sentence(failure.reason)


def _measure_here(precision: str | None) -> Device:
    """On two ranks, so that the link between them is measured too, unless there is one GPU."""
    num_gpus = torch.cuda.device_count()
    device = launch(_calibrate_rank, precision, nproc=min(num_gpus or 2, 2))[0]
    return dataclasses.replace(device, ranks_per_node=num_gpus or device.ranks_per_node)


def _calibrate_rank(precision: str | None) -> Device:
    has_gpus = torch.cuda.is_available()
    torch.distributed.init_process_group("nccl" if has_gpus else "gloo")
    device = torch.device("cuda", torch.distributed.get_rank()) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    return calibrate(device, DTYPES[precision or ("bf16" if has_gpus else "fp32")])


def _number_problems(values: Mapping[str, Any], kind: Any) -> list[str]:
    return [
        f"{name}={value!r} must be a {'whole ' * (kind is int)}number above 0."
        for name, value in values.items()
        if value is not None and not (isinstance(value, kind) and 0 < value < math.inf)
    ]


def _count(number: int) -> str:
    return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.3g}M"
