"""Imported once by the server that forks test ranks."""

import gc
import importlib

for name in (
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "transformers.trainer",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
    "datasets",
    "trainer_ext.trainer",
):
    importlib.import_module(name)

# Trainer collects garbage as it starts. In a fork that would copy every page of these modules.
gc.freeze()
