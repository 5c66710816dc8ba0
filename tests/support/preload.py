"""Imported once by the server that forks test ranks."""

import gc
import importlib

for name in (
    "torch.distributed.fsdp",
    "pytest",
    "transformers.trainer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
    "peft.tuners.lora.bnb",  # every get_peft_model imports it, and bitsandbytes with it
    "datasets",
    "trainer_ext.arguments",
    "trainer_ext.trainer",
):
    importlib.import_module(name)

# Its first call, which every save makes, compiles a thousand patterns.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

# Trainer collects garbage as it starts. In a fork that would copy every page of these modules.
gc.freeze()
