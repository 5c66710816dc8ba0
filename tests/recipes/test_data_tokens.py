import random

import pytest
import torch
from recipe_models import CHAT_TEMPLATE, byte_tokenizer, tiny_model

from recipes.common.mistakes import Mistake
from recipes.common.tally import Tally
from recipes.common.tokens import IGNORED, tokenised
from recipes.common.tokens.packing import PACKABLE_MODEL_TYPES, collate, packed

CHAT = {
    "messages": [
        {"role": role, "content": content}
        for role, content in zip(["user", "assistant"] * 3, ["q1", "why|a1", "q2", "why|a2", "q3"], strict=False)
    ]
}


def seen_and_learned(rows, max_length=200, tally=None, template=CHAT_TEMPLATE):
    tokenizer = byte_tokenizer(template)
    placed = [(f"line {line}", row) for line, row in enumerate(rows, start=1)]
    return [
        (tokenizer.decode(each["input_ids"]), tokenizer.decode([t for t in each["labels"] if t != IGNORED]))
        for each in tokenised(placed, tokenizer, max_length, tally or Tally())
    ]


def test_text_is_learned_whole_and_the_rest_on_answers_alone():
    assert seen_and_learned([{"text": "né"}, {"prompt": "né? ", "completion": "oui"}, CHAT]) == [
        ("<s>né</s>", "né</s>"),
        ("<s>né? oui</s>", "oui</s>"),
        (
            "[user]q1</s>\n[assistant]why|a1</s>\n[user]q2</s>\n[assistant]why|a2</s>",
            "why|a1</s>why|a2</s>",
        ),
    ]


def test_a_template_that_rewrites_earlier_turns():
    drops_reasoning = CHAT_TEMPLATE.replace(
        "message.content", "message.content if loop.last else message.content.split('|')[-1]"
    )
    assert seen_and_learned([CHAT], template=drops_reasoning) == [
        ("[user]q1</s>\n[assistant]why|a1</s>", "why|a1</s>"),
        ("[user]q1</s>\n[assistant]a1</s>\n[user]q2</s>\n[assistant]why|a2</s>", "why|a2</s>"),
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{{ raise_exception('no system') }}", "refuses this chat: no system")],
)
def test_a_chat_that_cannot_be_rendered_names_its_line(template, message):
    with pytest.raises(Mistake, match=f"line 2: .*{message}"):
        seen_and_learned([{"text": "a"}, CHAT], template=template)


def test_long_rows_are_split_truncated_or_skipped_and_counted():
    tally = Tally()
    rows = [
        {"text": "abcdefgh"},
        {"prompt": "ab", "completion": "cdef"},
        {"prompt": "abcd", "completion": "e"},
    ]
    assert seen_and_learned(rows, max_length=5, tally=tally) == [
        ("<s>abcd", "abcd"),
        ("defgh", "efgh"),
        ("h</s>", "</s>"),
        ("<s>abcd", "cd"),
    ]
    assert tally.lines() == [
        "1 split into sequences of 5 tokens (line 1)",
        "1 truncated to 5 tokens (line 2)",
        "1 skipped: no answer within 5 tokens (line 3)",
    ]


def documents(count, longest):
    generator = random.Random(0)
    ids = [generator.choices(range(2, 258), k=generator.randint(2, longest)) for _ in range(count)]
    return [{"input_ids": each, "labels": [IGNORED, *each[1:]]} for each in ids]


def test_packs_are_nearly_full_and_keep_every_document():
    originals = documents(500, longest=64)
    packs = list(packed(originals, 64))
    found = []
    for pack in packs:
        assert len(pack["input_ids"]) <= 64
        for token, position in zip(pack["input_ids"], pack["position_ids"], strict=True):
            if position == 0:
                found.append([])
            found[-1].append(token)
    assert sorted(found) == sorted(each["input_ids"] for each in originals)
    assert sum(map(len, found)) > 0.9 * 64 * len(packs)


@pytest.mark.parametrize("model_type", PACKABLE_MODEL_TYPES)
def test_packed_documents_do_not_see_each_other(model_type):
    model = tiny_model(model_type, use_cache=False, initializer_range=0.5).eval()
    originals = documents(7, longest=12)
    packs = list(packed(originals, 24))
    assert 1 < len(packs) < len(originals)
    with torch.no_grad():
        torch.testing.assert_close(model(**collate(packs)).loss, model(**collate(originals)).loss)
