"""Imported once by the server that forks test ranks."""

import gc
import importlib
import importlib.util
import os

for name in (
    "torch.distributed.fsdp",
    "pytest",
    "transformers.trainer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "trainer_ext.arguments",
    "trainer_ext.trainer",
):
    importlib.import_module(name)

# A machine with a GPU may have its own Python, without some of these.
for name in ("datasets", "peft", "triton"):
    if importlib.util.find_spec(name):
        importlib.import_module(name)

# Every get_peft_model imports this. On a GPU bitsandbytes starts CUDA as it loads, and no fork could use it after.
if os.environ.get("TEST_DEVICE") != "cuda" and all(map(importlib.util.find_spec, ("peft", "bitsandbytes"))):
    importlib.import_module("peft.tuners.lora.bnb")

# Its first call, which every save makes, compiles a thousand patterns.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")

# Trainer collects garbage as it starts. In a fork that would copy every page of these modules.
gc.freeze()
