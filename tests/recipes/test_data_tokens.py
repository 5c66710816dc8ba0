import random

import pytest
import tokenizers
import torch
import transformers
from recipe_models import CHAT_TEMPLATE, byte_tokenizer, tiny_model

from recipes.common.mistakes import Mistake
from recipes.common.tally import Tally
from recipes.common.tokens import IGNORED, long_text, tokenised
from recipes.common.tokens.packing import PACKABLE_MODEL_TYPES, collate, packed
from recipes.common.tokens.pairs import tokenised_pairs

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
            "[user]q1</s>\n[assistant]why|a1</s>\n[user]q2</s>\n[assistant]why|a2</s>\n",
            "why|a1</s>why|a2</s>",
        ),
    ]


def test_a_template_that_rewrites_earlier_turns():
    drops_reasoning = CHAT_TEMPLATE.replace(
        "message.content", "message.content if loop.last else message.content.split('|')[-1]"
    )
    assert seen_and_learned([CHAT], template=drops_reasoning) == [
        ("[user]q1</s>\n[assistant]why|a1</s>\n", "why|a1</s>"),
        ("[user]q1</s>\n[assistant]a1</s>\n[user]q2</s>\n[assistant]why|a2</s>\n", "why|a2</s>"),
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


def turn(role, content="", **extras):
    return {"role": role, "content": content, **extras}


CALL = {"type": "function", "function": {"name": "heat", "arguments": {"degrees": 21}}}
WITH_CALLS = CHAT_TEMPLATE.replace(
    "</s>", "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>"
)


def test_a_turn_with_weight_zero_is_seen_and_not_learned():
    chat = [turn("user", "q"), turn("assistant", "five", weight=0), turn("user", "no"), turn("assistant", "four")]
    assert seen_and_learned([{"messages": chat}]) == [
        ("[user]q</s>\n[assistant]five</s>\n[user]no</s>\n[assistant]four</s>\n", "four</s>")
    ]


def test_an_instruction_takes_the_chat_template_if_there_is_one():
    row = {"system": "s", "instruction": "q", "output": "a"}
    assert seen_and_learned([row]) == [("[system]s</s>\n[user]q</s>\n[assistant]a</s>\n", "a</s>")]
    assert seen_and_learned([row], template=None) == [("<s>s\n\nq\n\na</s>", "a</s>")]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHAT_TEMPLATE, "a tool call"),
        (WITH_CALLS.replace("message.tool_calls or []", "(message.tool_calls or [])[:1]"), "a tool call"),
        (WITH_CALLS.replace("message.content", "'' if message.tool_calls else message.content"), "the answer"),
    ],
)
def test_a_template_that_drops_a_call_or_an_answer_is_an_error(template, message):
    row = {"messages": [turn("user", "go"), turn("assistant", "ok", tool_calls=[CALL, CALL])]}
    call = '{"name": "heat", "arguments": {"degrees": 21}}'
    assert seen_and_learned([row], template=WITH_CALLS)[0][1] == f"ok{call}{call}</s>"
    with pytest.raises(Mistake, match=f"line 1, message 2: .* leaves out {message}"):
        seen_and_learned([row], template=template)


def test_context_that_a_template_drops_is_counted():
    template = CHAT_TEMPLATE.replace("in messages", "in messages if message.role != 'system'")
    chat = [turn("system", "s"), turn("user", "q"), turn("assistant", "a", reasoning_content="why")]
    seen_and_learned([{"messages": chat, "tools": [CALL]}], tally=(tally := Tally()), template=template)
    dropped = ["a turn of the system", "reasoning", "the list of tools"]
    assert list(tally.counts) == [f"with {what} left out by the chat template" for what in dropped]


def test_a_start_token_in_the_text_is_not_doubled():
    rows = [{"text": "<s>a</s>"}, {"prompt": "<s>q", "completion": "a"}]
    assert seen_and_learned(rows) == [("<s>a</s>", "a</s>"), ("<s>qa</s>", "a</s>")]


def test_a_template_that_pastes_arguments_gets_json():
    pastes = WITH_CALLS.replace("call.function | tojson", "call.function.arguments")
    row = {"messages": [turn("user", "go"), turn("assistant", tool_calls=[CALL])]}
    assert seen_and_learned([row], template=pastes)[0][1] == '{"degrees": 21}</s>'


def test_a_rows_options_reach_the_template():
    row = {"messages": [turn("user", "q"), turn("assistant", "a")], "chat_template_kwargs": {"mood": "calm"}}
    assert seen_and_learned([row], template="{{ mood }}" + CHAT_TEMPLATE)[0][0].startswith("calm[user]q")


def test_a_pair_is_scored_on_the_assistants_turns_alone():
    pairs = pytest.importorskip("recipes.common.data.pairs")
    tokenizer, tally, question = byte_tokenizer(), Tally(), turn("user", "q")
    pair = {
        "chosen": {"messages": [question, turn("assistant", "look"), turn("tool", "12"), turn("assistant", "noon")]},
        "rejected": {"messages": [question, turn("assistant", "late")]},
    }
    too_long = {name: {"prompt": "x" * 99, "completion": name} for name in pair}
    text = {"chosen": {"prompt": "<s>q", "completion": " a"}, "rejected": {"prompt": "<s>q", "completion": " b"}}
    found = list(tokenised_pairs([("line 1", pair), ("line 2", too_long), ("line 3", text)], tokenizer, 90, tally))
    assert [tokenizer.decode(each["prompt_ids"]) for each in found] == ["[user]q</s>\n[assistant]", "<s>q"]
    assert tally.lines() == ["1 skipped: no answer within 90 tokens (line 2)"]
    batch = pairs.collate_pairs(found)
    rows = zip(batch["input_ids"], batch["completion_mask"], strict=True)
    scored = [tokenizer.decode(ids[mask.bool()]) for ids, mask in rows]
    assert scored == ["look</s>noon</s>", " a</s>", "late</s>", " b</s>"]


def test_tokenised_rows_are_used_as_they_are():
    a, b, c = byte_tokenizer().convert_tokens_to_ids(["a", "b", "c"])
    rows = [{"input_ids": [a, b, c]}, {"text": "x"}, {"input_ids": [a, b, c], "labels": [IGNORED, IGNORED, c]}]
    assert seen_and_learned(rows) == [("abc", "bc"), ("<s>x</s>", "x</s>"), ("abc", "c")]
    with pytest.raises(Mistake, match="line 1: 258 is not among the 258 tokens"):
        seen_and_learned([{"input_ids": [a, 258]}])


@pytest.mark.parametrize("splitter", ["bytes", "metaspace", "words"])
def test_chunks_give_the_tokens_of_the_whole_text(monkeypatch, splitter):
    generator = random.Random(0)
    words = ["the", "then", "other", "é", "😀", "字字", "\n\n", "  ", "12345", "=" * 70, "</s>"]
    text = "".join(generator.choice(words) + generator.choice(["", " "]) for _ in range(1500))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = {
        "bytes": tokenizers.pre_tokenizers.ByteLevel(),
        "metaspace": tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first"),
        "words": tokenizers.pre_tokenizers.Whitespace(),
    }[splitter]
    options = {"special_tokens": ["<s>", "</s>"], "vocab_size": 60, "max_token_length": 8, "show_progress": False}
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(**options))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    rows = [("", {"text": text}), ("", {"prompt": text[:3000], "completion": text[3000:]})]
    whole = list(tokenised(rows, tokenizer, 2500, Tally()))
    assert len(whole) > 2
    for size in (500, 777):
        monkeypatch.setattr(long_text, "CHUNK_CHARACTERS", size)
        assert list(tokenised(rows, tokenizer, 2500, Tally())) == whole
    lengths, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda t, x, **kw: lengths.append(len(x)) or call(t, x, **kw))
    list(tokenised(rows, tokenizer, 2500, Tally()))
    assert max(lengths) == 777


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
