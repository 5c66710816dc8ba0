"""The size of a model's key-value cache, from its configuration."""

from typing import Any


def numbers_per_token(config: Any) -> int:
    """In all layers. It errs on the large side for sliding windows and for compressed keys."""
    config = config.get_text_config(decoder=True)
    num_heads = getattr(config, "num_attention_heads", 1)
    key_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    key_width = key_width or getattr(config, "hidden_size", 0) // num_heads
    value_width = getattr(config, "v_head_dim", None) or key_width
    num_cached_heads = getattr(config, "num_key_value_heads", None) or num_heads
    return getattr(config, "num_hidden_layers", 0) * num_cached_heads * (key_width + value_width)
