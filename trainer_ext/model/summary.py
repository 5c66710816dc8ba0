"""The table that a run logs as it starts."""

from transformers import TrainingArguments

from trainer_ext.model.parallel_model import ParallelModel


def describe(parallel: ParallelModel, args: TrainingArguments, has_own_loss: bool = False) -> str:
    layout = parallel.topology.layout
    structure = parallel.plan.structure
    notes = {strategy.axis: strategy.describe() for strategy in parallel.plan.strategies}
    degrees = [
        f"{axis} {getattr(layout, axis)}" + (f" ({notes[axis]})" if notes.get(axis) else "")
        for axis in layout.declared_axes()
        if axis != "context" or layout.context > 1
    ]
    rows = args.per_device_train_batch_size
    steps = args.gradient_accumulation_steps
    replicas = layout.num_replicas
    lines = [
        f"ranks         {layout.world_size} = {' x '.join(degrees)}",
        f"global batch  {rows * steps * replicas} = rows {rows} x micro-batches {steps} x replicas {replicas}",
    ]
    if layout.expert > 1:
        lines.append(f"experts       over {layout.expert} ranks: {notes['expert']}")
    if (reason := parallel.fast_paths.why_padding_stays(has_own_loss)) and not parallel.fast_paths.verdict.attention:
        lines.append(f"padding       computed, as {reason}")
    if whole := parallel.fast_paths.regions.describe():
        lines.append(f"not split     {whole}")
    if offloaded := parallel.plan.options.offloaded:
        lines.append(f"on the host   {', '.join(offloaded)}")
    table = [("stage", "layers", "parameters")]
    for stage in range(layout.pipeline):
        chunks = [chunk for chunk in parallel.split.chunks if chunk.stage == stage]
        count = sum(p.shape.numel() for p in {p for chunk in chunks for p in chunk.placements if p.is_parameter})
        layers = ", ".join(_span(chunk.layers) for chunk in chunks) if structure.stacks else "all"
        table.append((str(stage), layers, f"{count:,}"))
    width = max(len(layers) for _, layers, _ in table)
    return "\n".join(lines + [f"{stage:<14}{layers:<{width}}{count:>16}" for stage, layers, count in table])


def _span(layers: range) -> str:
    if len(layers) > 1:
        return f"{layers[0]}-{layers[-1]}"
    return str(layers[0]) if layers else "none"
