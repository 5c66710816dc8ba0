"""Preference pairs to the columns that TRL's DPO collator takes."""

from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from recipes.common.rows.columns import PlacedRow
from recipes.common.rows.formats import IGNORED
from recipes.common.tally import Tally
from recipes.common.tokens import RowTokenizer


def tokenised_pairs(
    pairs: Iterable[PlacedRow], tokenizer: PreTrainedTokenizerBase, max_length: int, tally: Tally
) -> Iterator[dict[str, list[int]]]:
    """`chosen_mask` and `rejected_mask` cover the prompt too. They are 0 on a tool's result inside an answer."""
    rows = RowTokenizer(tokenizer, max_length)
    for place, pair in pairs:
        if not (sides := rows.pair_sequences(place, pair, tally)):
            continue
        chosen, rejected = (sides[name]["input_ids"] for name in ("chosen", "rejected"))
        masks = {name: [int(label != IGNORED) for label in side["labels"]] for name, side in sides.items()}
        answer_start = min(mask.index(1) for mask in masks.values())
        prompt_length = next((index for index in range(answer_start) if chosen[index] != rejected[index]), answer_start)
        yield {
            "prompt_ids": chosen[:prompt_length],
            "chosen_ids": chosen[prompt_length:],
            "rejected_ids": rejected[prompt_length:],
            "chosen_mask": masks["chosen"],
            "rejected_mask": masks["rejected"],
        }
