"""A split that a trial found, with the other features: compiling, bf16, quantized and lazy weights, checkpoints."""

import functools

import peft
import pytest
import torch
import transformers
from families import small, small_model
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE2,
    Script,
    assert_matches_reference,
    assert_same_updates,
    compare_all,
)
from ranks import run_ranks

import trainer_ext

pytestmark = [pytest.mark.parity, pytest.mark.wide]

TWO = {"num_hidden_layers": 2}
HYBRID = TWO | {"layer_types": ["linear_attention", "full_attention"]}


class WithOwnArguments(Script):
    """`own` are not for the reference run."""

    def trainer(self, layout, folder):
        return Script.trainer(
            Script(**{**vars(self.script), "args": self.args | (self.own if layout else {})}), layout, folder
        )

    @classmethod
    def of(cls, script, **own):
        made = cls(**vars(script))
        made.script, made.own = script, own
        return made


@pytest.mark.parametrize("own", [{"torch_compile_backend": "aot_eager"}, {"recompute": "selective"}], ids=str)
def test_compiled_and_recomputed(own, tmp_path):
    scripts = {name: WithOwnArguments.of(small(name, **TWO), **own) for name in ("deepseek_v3", "gpt_oss", "bloom")}
    for name, script in scripts.items():
        compare_all({name: script}, [SP2], tmp_path, ranks=2)


def test_bf16():
    script = small("qwen3_5_text", {"bf16": True}, **HYBRID)
    assert_matches_reference(script, SP2, tolerance=3e-2)


def loaded(folder, is_lazy, is_quantized):
    load = trainer_ext.load_lazily if is_lazy else transformers.AutoModelForCausalLM.from_pretrained
    if not is_quantized:
        return load(folder)
    model = load(folder, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), dtype=torch.float32)
    targets = ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


class Lazy(Script):
    def trainer(self, layout, folder):
        return Script.trainer(self.but(model=functools.partial(self.model, is_lazy=bool(layout))), layout, folder)


@pytest.mark.parametrize(("family", "is_quantized"), [("qwen3_5_moe_text", False), ("deepseek_v3", True)])
def test_lazy_and_quantized_weights(family, is_quantized, tmp_path):
    small_model(family, hidden_size=64).save_pretrained(tmp_path)
    build = functools.partial(loaded, tmp_path, is_quantized=is_quantized)
    assert_matches_reference(Lazy(**vars(small(family, {"learning_rate": 0.002})) | {"model": build}), SP2)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "falcon"])
def test_a_checkpoint_goes_on_elsewhere(family, tmp_path):
    script = small(family, ADAMW | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2})
    resumed = script.but(run=lambda trainer: trainer.train(f"{tmp_path}/first/checkpoint-2").global_step)
    run_ranks(1, script.outcome, None, tmp_path / "twin")
    run_ranks(4, script.outcome, SP2 | STAGE2, tmp_path / "first")
    run_ranks(2, resumed.outcome, PP2, tmp_path / "second")
    assert_same_updates(tmp_path / "second", tmp_path / "twin", 2e-3)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "bloom", "jamba"])
def test_the_planner_prices_it(family):
    settings = {"world_size": 2, "seq_len": 16, "global_batch": 4}
    (split, *_), (whole, *_) = (
        trainer_ext.plan(small_model(family).config, **settings, **layout)
        for layout in (SP2, {"tensor_parallel_degree": 1, "pipeline_parallel_degree": 1, "sharding": "stage1"})
    )
    assert split.arguments["sequence_parallel"] and not whole.arguments.get("sequence_parallel")
