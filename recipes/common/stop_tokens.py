"""Make `generate` stop at the token that the model learns to end its turn with."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from recipes.common.tokens.templates import ChatTemplate


def add_stop_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """A base model knows only its end-of-text token, and a chat template often ends a turn with another."""
    known = model.generation_config.eos_token_id
    ids = list(known) if isinstance(known, list) else [known]
    ids.append(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        ids += ChatTemplate(tokenizer).stop_token_ids()
    unique = [token for token in dict.fromkeys(ids) if token is not None]
    if unique not in ([], [known]):
        model.generation_config.eos_token_id = unique
