"""The planner and `check` on encoder-decoders, vision-language models and layers that share keys."""

import pytest
import transformers
from parity import PP2

import trainer_ext
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.models import build, shrink
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.usage import Setting

CONFIGS = {
    "t5": lambda: transformers.T5Config(decoder_start_token_id=0),
    "bart": transformers.BartConfig,
    "whisper": lambda: transformers.WhisperConfig(max_source_positions=20),
    "llava": transformers.LlavaConfig,
    "gemma3": transformers.Gemma3Config,
    "qwen3_vl": transformers.Qwen3VLConfig,
    "hybrid": transformers.Qwen3_5TextConfig,
    "gemma4": lambda: transformers.Gemma4TextConfig(num_hidden_layers=12, num_kv_shared_layers=4),
}


@pytest.mark.wide(but=["t5"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_planner_prices_the_pipeline_that_the_trainer_cuts(name):
    model, options = build(shrink(CONFIGS[name](), 4, 263)), ParallelOptions(**PP2, recompute="selective")
    profile, layout = Profile(model, Setting(16, is_gpu=True)), options.resolve(2)
    assert profile.is_traced and "pipeline" not in profile.limits, profile.limits
    chunks = profile.chunks_of(Choice.of(options, layout, 2, 4, recomputes=False))
    cut = plan_model(model, options, layout).pipeline.cut()
    assert [sum(count for _, count in chunk.layers) for chunk in chunks] == [len(layers) for layers in cut]
    assert all(usage.saved > 0 for chunk in chunks for usage, _ in chunk.layers)
    priced = sum(chunk.in_layers.total + chunk.root.total for chunk in chunks) - chunks[0].tied.total
    assert priced == sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.wide(but=["t5"])
@pytest.mark.parametrize("name", ["t5", "bart", "whisper", "gemma4"])
def test_the_planner_prices_their_layers_split_by_heads(name):
    profile = Profile(build(shrink(CONFIGS[name](), 4, 263)), Setting(16, is_gpu=True))
    assert "tensor" not in profile.limits, profile.limits
    whole, split = (
        profile.uncut(Choice.of(options, options.resolve(degree), 2, 4, recomputes=False))
        for degree in (1, 2)
        for options in [ParallelOptions(tensor_parallel_degree=degree)]
    )
    for (alone, _), (shared, _) in zip(whole.layers, split.layers, strict=True):
        assert 0.5 <= shared.forward.flops / alone.forward.flops < 0.6
        sums = [each.is_backward for each in shared.transfers if each.kind == "all_reduce"]
        assert 2 <= sums.count(False) <= 4  # one for each of the layer's own blocks


@pytest.mark.wide
@pytest.mark.parametrize("name", ["t5", "llava"])
def test_check_shrinks_them(name):
    arguments = PP2 | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    verdict = trainer_ext.check(CONFIGS[name](), arguments, nproc=2)
    assert verdict, str(verdict)
