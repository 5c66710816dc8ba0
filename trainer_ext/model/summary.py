"""The table that a run logs as it starts."""

from collections.abc import Iterator

from transformers import TrainingArguments

from trainer_ext.model.fast_paths.readers import Reader
from trainer_ext.model.parallel_model import ParallelModel


def describe(parallel: ParallelModel, args: TrainingArguments, reader: Reader = Reader.MODELS_LOSS) -> str:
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
    lines += _work_that_stays(parallel, parallel.fast_paths.reader_for(reader))
    if whole := parallel.fast_paths.regions.describe():
        lines.append(f"not split     {whole}")
    if offloaded := parallel.plan.options.offloaded:
        lines.append(f"on the host   {', '.join(offloaded)}")
    lines += [f"note          {note}" for note in _missed_gains(parallel, steps)]
    lines += getattr(args, "translation_lines", [])
    table = [("stage", "layers", "parameters")]
    for stage in range(layout.pipeline):
        chunks = [chunk for chunk in parallel.split.chunks if chunk.stage == stage]
        count = sum(p.shape.numel() for p in {p for chunk in chunks for p in chunk.placements if p.is_parameter})
        layers = ", ".join(_span(chunk.layers) for chunk in chunks) if structure.stacks else "all"
        table.append((str(stage), layers, f"{count:,}"))
    width = max(len(layers) for _, layers, _ in table)
    return "\n".join(lines + [f"{stage:<14}{layers:<{width}}{count:>16}" for stage, layers, count in table])


def _missed_gains(parallel: ParallelModel, num_micro_batches: int) -> Iterator[str]:
    """Layouts that work, and don't give what they were chosen for."""
    layout = parallel.topology.layout
    stage = parallel.plan.options.sharding
    if stage and layout.sharding * layout.context == 1:
        if layout.world_size == 1:
            fix = 'Start several with `torchrun --nproc-per-node N`, or use offload="optimizer".'
        else:
            fix = "Raise sharding_parallel_degree." if layout.data > 1 else "Start more ranks, or lower another degree."
        cause = "one process" if layout.world_size == 1 else "one rank in each sharding group"
        yield f'sharding="{stage}" saves no memory with {cause}. {fix}'
    if num_micro_batches < layout.pipeline:
        yield (
            f"with {num_micro_batches} micro-batch{'es' * (num_micro_batches > 1)} a step, the pipeline saves memory "
            f"but its {layout.pipeline} stages never all work at once. Set gradient_accumulation_steps to "
            f"{layout.pipeline} or more, at best {4 * layout.pipeline}, and lower per_device_train_batch_size to match."
        )


def _work_that_stays(parallel: ParallelModel, reader: Reader) -> list[str]:
    """Only for a model that generates text or scores it, where a user could expect these shortcuts."""
    tokens = parallel.fast_paths.tokens
    config = parallel.plan.structure.config
    is_causal = type(parallel.core).__name__.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if tokens.verdict.attention and not (is_causal and not config.is_encoder_decoder):
        return []
    padding = tokens.why_padding_stays(reader)
    prefixes = tokens.why_prefixes_repeat(reader)
    lines = [f"padding       computed, as {padding}"] if padding else []
    return lines + ([f"prefixes      computed for each row, as {prefixes}"] if prefixes else [])


def _span(layers: range) -> str:
    if len(layers) > 1:
        return f"{layers[0]}-{layers[-1]}"
    return str(layers[0]) if layers else "none"
