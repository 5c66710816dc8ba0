"""Every method that peft exports, set up for a tiny model."""

import dataclasses
import tempfile

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

CONFIGS = {method.name: config for method, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
# LoRA's variants, by the setting that turns each on.
VARIANTS = {
    "DoRA": {"use_dora": True},
    "activated LoRA": {"alora_invocation_tokens": [5]},
    "LoRA with trained tokens": {"trainable_token_indices": [3, 4, 5], "modules_to_save": ["norm"]},
    "LoRA on repeated layers": {"layer_replication": [(0, 2), (1, 2)]},
}
METHODS = [*CONFIGS, *VARIANTS]
# Each is given to the methods that have a field of its name.
_SMALL = {
    **{"r": 2, "num_virtual_tokens": 3, "encoder_hidden_size": 8, "block_size": 4, "n_frequency": 20, "group_size": 4},
    **{"adapter_len": 2, "adapter_layers": 1, "token_indices": [3, 4, 5], "num_subspaces": 2, "progressbar": False},
    **{
        "num_vectors": 4,
        "vector_length": 4,
        "theta_d_length": 16,
        "u": 4,
        "shadow_dropout": 0.0,
        "xlora_dropout_p": 0.0,
    },
    **{"total_step": 10, "xlora_size": 8, "effective_rank": 4, "sparsity": 0.5, "random_seed": 0},
}
_OWN = {
    "OFT": {"r": 0, "oft_block_size": 4},
    "CPT": {"cpt_token_ids": [3, 4, 5], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 2, 3]},
    "IA3": {"feedforward_modules": []},
    "XLORA": {"hidden_size": 32},
}
_WITH_OWN_TARGETS = {"ADAPTION_PROMPT", "LN_TUNING", "TRAINABLE_TOKENS", "SHADOW"}


def adapted(model, method):
    """The adapter's weights are moved off their start, where many methods would change nothing."""
    config = CONFIGS.get(method, peft.LoraConfig)
    fields = {field.name for field in dataclasses.fields(config)}
    settings = {name: value for name, value in _SMALL.items() if name in fields}
    settings |= _OWN.get(method, {}) | VARIANTS.get(method, {})
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    if "target_modules" in fields and method not in _WITH_OWN_TARGETS:
        settings["target_modules"] = sorted(names & {"q_proj", "o_proj", "c_attn", "dense"})
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        if method == "XLORA":
            model.config.use_cache = False
            experts = adapted(type(model)(model.config), "LORA")
            experts.save_pretrained(folder)
            settings["adapters"] = {"0": folder, "1": folder}
        model = peft.get_peft_model(model, config(task_type="CAUSAL_LM", **settings))
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.05)
    return model
