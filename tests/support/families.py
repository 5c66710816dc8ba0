"""A tiny model of almost any family, from the fields that its configuration has."""

import functools
import re

import torch
import transformers
from parity import VOCABULARY, Script, text_rows

# By pattern of a field's name. The first that matches counts.
SIZES = {
    r"vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|word_embed_proj_dim": 32,
    r"(num_hidden|num|encoder|decoder|num_decoder)_layers": 4,
    r"(num|encoder|decoder)_attention_heads|num_heads|linear_num_value_heads": 4,
    r"num_key_value_heads|linear_num_key_heads|n_groups|num_experts_per_tok|moe_k": 2,
    r"(global_|v_|mamba_|linear_key_|linear_value_)?head_dim|d_kv|mamba_d_head": 8,
    r"qk_[nr]ope_head_dim|rotary_dim|laurel_rank|(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size": 4,
    r"(moe|shared)\w*_intermediate_size": 24,
    r"intermediate_size(_mlp)?|(encoder_|decoder_)?ffn_dim|d_ff": 48,
    r"(num|num_local|n_routed|moe_num)_experts": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(kv|q)_lora_rank|hidden_size_per_layer_input|mamba_(n|num)_heads": 8,
    r"mamba_d_ssm": 64,
    r"sliding_window|attention_chunk_size|window_size": 6,
    r"(initializer_range|init_std)": 0.1,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
}
_SHARED_KEYS = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
OWN_SIZES = {
    "deepseek_v2": _LATENT | {"num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "falcon": {"head_dim": None},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS | {"global_head_dim": 16},
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "t5": {"decoder_start_token_id": 0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
}


def small_config(family, **changes):
    default = transformers.AutoConfig.for_model(family)
    fields = default.to_dict()
    names = {name: name for name in fields} | {
        alias: name for alias, name in default.attribute_map.items() if name in fields
    }
    sizes = {}
    for alias, name in names.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, alias)), None)
        sizes |= {} if size is None else {name: size}
    sizes |= {name: 0.0 for name, value in fields.items() if "drop" in name and isinstance(value, float)}
    sizes |= {"use_cache": False} | OWN_SIZES.get(family, {}) | changes
    return transformers.AutoConfig.for_model(family, **{name: each for name, each in sizes.items() if each is not None})


def small_model(family, lora=None, **changes):
    """Weights that start as zeros or ones are randomised, since those hide faults."""
    torch.manual_seed(0)
    config = small_config(family, **changes)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **lora))
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.ndim == 1 or each.min() == each.max()):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def small(family, args=None, **changes):
    rows = text_rows()
    if transformers.AutoConfig.for_model(family).is_encoder_decoder:
        rows = [row | {"labels": row["input_ids"][::2]} for row in rows]
    build = functools.partial(small_model, family, **changes)
    return Script(build, rows, {"learning_rate": 0.02} | (args or {}), micro_batches=2)
