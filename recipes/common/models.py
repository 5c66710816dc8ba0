"""The configuration, the tokenizer and the model that a recipe's settings name."""

from typing import Any

import torch
from transformers import AutoConfig, BitsAndBytesConfig, PreTrainedModel, TrainingArguments

from recipes.common.mistakes import Mistake
from recipes.common.settings import Settings
from trainer_ext import load_lazily


def load_config(settings: Settings) -> Any:
    """Also checks `max_length` against it."""
    name = settings.model_name_or_path
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise Mistake(f"{name} comes with code of its own. If you trust it, set trust_remote_code.") from None
        raise Mistake(
            f"model_name_or_path={name} is neither a model's folder nor a model that the hub will serve: "
            f"{str(error).splitlines()[0]}"
        ) from None
    limit = getattr(config, "max_position_embeddings", None)
    if limit and settings.max_length > limit:
        raise Mistake(f"max_length={settings.max_length} is too long for {name}. Use {limit} or less.")
    return config


def load_model(
    settings: Settings, args: TrainingArguments, is_frozen: bool = False, quantization: str | None = None
) -> PreTrainedModel:
    """With its weights still in their files. Trained weights need fp32 for their small updates; frozen ones don't."""
    is_half = is_frozen and args.bf16 and load_config(settings).dtype in (torch.bfloat16, torch.float16)
    options: dict[str, Any] = {"dtype": settings.dtype or ("bfloat16" if is_half else "float32")}
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    if quantization == "int8":
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif quantization:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype="bfloat16" if args.bf16 else "float16" if args.fp16 else "float32",
        )
    try:
        return load_lazily(settings.model_name_or_path, trust_remote_code=settings.trust_remote_code, **options)
    except ImportError as error:  # of an attention kernel, or of what remote code needs
        raise Mistake(str(error)) from None
