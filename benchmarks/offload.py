"""What offloading and quantization leave on a rank's device, how far 8-bit AdamW drifts, and what the planner fits.

A CPU has no second memory, so there a tensor counts as offloaded where it is one that was sent to the host.
"""

import tempfile
from dataclasses import replace
from typing import Any

import peft
import torch
import transformers

import trainer_ext
from benchmarks.report import Report, build_parser, mebibytes
from benchmarks.workload import LLAMA_8B, W, Workload
from strategies import compat
from strategies.ops.quantized import planned_packing
from strategies.parameters.placements import local_part
from trainer_ext.training.optimizers.bucketed_step import is_offloaded

LAYOUTS = {
    "stage 3": {"sharding": "stage3"},
    "tensor": {"tensor_parallel_degree": 2},
    "pipeline": {"pipeline_parallel_degree": 2, "pipeline_layers": [4, 4]},
}
QUANTIZATIONS = {
    "nf4, double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
SHORT_W = replace(W, sequence_length=32, micro_batch_size=1, num_micro_batches=2)
LLAMA_70B = replace(LLAMA_8B, hidden_size=8192, intermediate_size=28672, num_layers=80, num_heads=64)
NUM_DRIFT_STEPS = 20


def _trainer(model: Any, workload: Workload, num_steps: int, folder: str, **settings: Any) -> Any:
    settings |= {"max_steps": num_steps, "per_device_train_batch_size": workload.micro_batch_size}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "use_cpu": torch.cuda.device_count() < 2}
    settings |= {"log_level": "error"}  # or the start-up tables would land among the figures
    replicas = trainer_ext.AutoParallelArguments(folder, **settings).dataset_world_size
    args = trainer_ext.AutoParallelArguments(
        folder, gradient_accumulation_steps=workload.num_micro_batches // replicas, **settings
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in workload.build_tokens(num_steps).flatten(0, 2)]
    trainer = trainer_ext.AutoParallelTrainer(model=model, args=args, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _state_on_device(workload: Workload, folder: str) -> list[int]:
    """For each layout, without and with offload."""
    sizes = []
    for settings in (layout | {"offload": offload} for layout in LAYOUTS.values() for offload in (None, "optimizer")):
        trainer = _trainer(workload.build_model(), workload, 2, folder, **settings)
        trainer.train()
        state = compat.tree_leaves(list(trainer.optimizer.state.values()))
        here = [each for each in state if each.device.type == trainer.args.device.type and not is_offloaded(each)]
        sizes.append(sum(local_part(tensor).nbytes for tensor in here))
    return sizes


def _quantized_bytes(workload: Workload, folder: str, layouts: list[dict[str, Any]]) -> list[int]:
    sizes = []
    for settings, layout in ((settings, layout) for settings in QUANTIZATIONS.values() for layout in layouts):
        model = trainer_ext.load_lazily(folder, quantization_config=transformers.BitsAndBytesConfig(**settings))
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        layers = filter(planned_packing, _trainer(model, workload, 1, folder, **layout).model.modules())
        tensors = [each for layer in layers for each in (layer.parameters() if layout else layer.state_dict().values())]
        sizes.append(sum(local_part(tensor).nbytes for tensor in tensors if not tensor.is_meta))
    return sizes


def _trained(workload: Workload, folder: str, runs: list[dict[str, Any]]) -> list[torch.Tensor]:
    """Each run's weights, end to end."""
    results = []
    for settings in runs:
        trainer = _trainer(workload.build_model(), workload, NUM_DRIFT_STEPS, folder, learning_rate=1e-4, **settings)
        trainer.train()
        results.append(_flat(trainer.accelerator.get_state_dict(trainer.model)))
    return results


def _flat(state: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([state[name].cpu().flatten() for name in sorted(state)])


def _on_ranks(num_ranks: int, function: Any, *args: Any) -> list[Any]:
    return trainer_ext.launch(function, *args, nproc=num_ranks)


def state(workload: Workload, folder: str, report: Report) -> None:
    report.start_table("MiB of AdamW's state on the fuller of two devices, for W.", ["layout", "kept", "offloaded"])
    sizes = list(map(max, zip(*_on_ranks(2, _state_on_device, workload, folder), strict=True)))
    for name, kept, offloaded in zip(LAYOUTS, sizes[::2], sizes[1::2], strict=True):
        report.add_row([name, mebibytes(kept), mebibytes(offloaded)], row=name, kept=kept, offloaded=offloaded)


def quantized(workload: Workload, folder: str, report: Report) -> None:
    report.start_table("W's quantized bytes on the fuller of two ranks, over one process's.", ["base", *LAYOUTS])
    workload.build_model().save_pretrained(folder)
    (wholes,) = _on_ranks(1, _quantized_bytes, workload, folder, [{}])
    parts = map(max, zip(*_on_ranks(2, _quantized_bytes, workload, folder, list(LAYOUTS.values())), strict=True))
    for name, whole in zip(QUANTIZATIONS, wholes, strict=True):
        shares = [next(parts) / whole for _ in LAYOUTS]
        report.add_row([name, *(f"{share:.3f}" for share in shares)], row=name, shares=shares)


def drift(workload: Workload, folder: str, report: Report) -> None:
    caption = f"After {NUM_DRIFT_STEPS} steps of W, the distance from one process's weights, over that of its update."
    report.start_table(caption, ["optimizer", *LAYOUTS])
    start, optimizers = _flat(workload.build_model().state_dict()), ["adamw_torch_fused", "adamw_bnb_8bit"]
    for optim in optimizers:
        ((want,),) = _on_ranks(1, _trained, workload, folder, [{"optim": optim}])
        results = _on_ranks(2, _trained, workload, folder, [each | {"optim": optim} for each in LAYOUTS.values()])[0]
        errors = [float((got - want).norm() / (want - start).norm()) for got in results]
        report.add_row([optim, *(f"{error:.0e}" for error in errors)], row=optim, errors=errors)


def plans(_: Workload, __: str, report: Report) -> None:
    report.start_table("Predicted for rows of 2,048 tokens on two cards.", ["run", "GiB", "usable GiB", "flags"])
    for name, shape, gigabytes, settings in (
        ("QLoRA of 70B", LLAMA_70B, 48, {"lora_rank": 16, "quantization": "nf4", "weights": "bf16"}),
        ("all of 8B", LLAMA_8B, 80, {}),
    ):
        with torch.device("meta"):
            config = shape._build_base().config
        memory = gigabytes * 1e9 / 2**30
        best = trainer_ext.plan(config, world_size=2, seq_len=2048, global_batch=16, memory_gb=memory, **settings)[0]
        cells = [f"{name} on {gigabytes} GB", f"{best.memory_gb:.1f}", f"{0.9 * memory:.1f}", f"`{best.flags}`"]
        report.add_row(cells, row=name, memory_gb=best.memory_gb, arguments=best.arguments)


def main() -> None:
    tables = {table.__name__: table for table in (state, quantized, drift, plans)}
    options = build_parser(__doc__, tables).parse_args()
    report = Report(options)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            tables[name](SHORT_W.shrunk() if options.tiny else SHORT_W, folder, report)


if __name__ == "__main__":
    main()
