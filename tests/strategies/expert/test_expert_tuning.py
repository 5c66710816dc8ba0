"""Mixtures as they are tuned: on a quantized base with LoRA, and saved as the upstream Trainer saves them."""

import functools

import pytest
import torch
import transformers
from parity import CP2, PP2, SP2, STAGE3, TP2, VOCABULARY, Script, assert_matches_reference, tiny_model

from trainer_ext import load_lazily

pytestmark = pytest.mark.parity
EP2 = {"expert_parallel_degree": 2}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {"all linear": {"target_modules": "all-linear"}, "on experts": ON_EXPERTS}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4},  # its experts are stored transposed
}


def adapted(folder, adapters, is_lazy):
    import bitsandbytes
    import peft

    load = load_lazily if is_lazy else transformers.AutoModelForCausalLM.from_pretrained
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = load(folder, quantization_config=bits, dtype=torch.float32)
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **adapters))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for name, weight in model.named_parameters() if "lora_" in name):
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return model


class LazyWhereSplit(Script):
    def trainer(self, layout, folder):
        return Script.trainer(self.but(model=functools.partial(self.model, is_lazy=layout is not None)), layout, folder)


@pytest.mark.memory_matrix
@pytest.mark.parametrize("adapters", ADAPTERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_a_quantized_mixture(family, adapters, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_experts_per_tok": 2}
    tiny_model(family, **sizes, **FAMILIES[family]).save_pretrained(tmp_path)
    script = LazyWhereSplit(functools.partial(adapted, str(tmp_path), ADAPTERS[adapters]), micro_batches=2)
    others = [STAGE3, PP2, CP2, SP2] if family == "mixtral" else []
    assert_matches_reference(script, EP2, TP2, *others)


def qwen3_vl_moe(expert_width):
    """Whether its experts are transposed as they are saved depends on their parameter's shape."""
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "rope_parameters": rotary}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": expert_width}
    text = {"vocab_size": VOCABULARY + 4, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    markers = ("image", "video", "vision_start", "vision_end")
    ids = {f"{name}_token_id": VOCABULARY + index for index, name in enumerate(markers)}
    torch.manual_seed(0)
    config = transformers.Qwen3VLMoeConfig(text_config=text | heads | experts, vision_config=vision, **ids)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@pytest.mark.wide(but=["square"])
@pytest.mark.parametrize(("width", "layouts"), [(16, [EP2]), (24, [EP2, TP2, STAGE3])], ids=["square", "oblong"])
def test_split_experts_are_saved_the_way_round_that_whole_ones_are(width, layouts):
    assert_matches_reference(Script(functools.partial(qwen3_vl_moe, width), args={"max_steps": 1}), *layouts)
