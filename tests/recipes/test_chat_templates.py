"""Every chat template that TRL ships, against what we didn't write: `apply_chat_template` and TRL's own masks."""

import itertools
import json
import re
from pathlib import Path

import pytest
from recipe_models import byte_tokenizer

from recipes.common.mistakes import Mistake
from recipes.common.rows.columns import Columns
from recipes.common.rows.reading import read_rows
from recipes.common.tally import Tally
from recipes.common.tokens import IGNORED, RowTokenizer
from recipes.common.tokens.templates import ChatTemplate

trl = pytest.importorskip("trl")
TEMPLATES = {path.stem: path for path in sorted(Path(trl.__file__).parent.glob("chat_templates/*.jinja"))}
# One of each habit that the code provides for.
QUICK = [
    "deepseekv3",
    "gemma4_training",
    "glm4moe",
    "gptoss",
    "idefics3",
    "lfm2_2_5_v4",
    "llama3_1_v2",
    "phi3",
    "qwen3",
]


def turn(role, content="", **extras):
    return {"role": role, "content": content, **extras}


ARGUMENTS = {"city": "SayOslo"}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "HearTool", "parameters": SCHEMA}}]
RESULT = turn("tool", "HearResult", name="weather", tool_call_id="call00001")
FIRST, SECOND = turn("user", "HearFirst"), turn("user", "HearSecond")
# A word that starts with "Say" must be learned once, and one that starts with "Hear" never.
CHATS = {
    "system": [turn("system", "HearSystem"), FIRST, turn("assistant", "SayOne")],
    "remark": [FIRST, turn("assistant", "SayLook", tool_calls=[CALL]), RESULT, turn("assistant", "SayDry")],
    "text": [FIRST, turn("assistant", "SayOne"), SECOND, turn("assistant", "SayTwo")],
    "tools": [FIRST, turn("assistant", tool_calls=[CALL]), RESULT, turn("assistant", "SayDry")],
    "reasoning": [
        *(FIRST, turn("assistant", "SayOne", reasoning_content="SayWhy")),
        *(SECOND, turn("assistant", "SayTwo", reasoning_content="SayBecause")),
    ],
    "context": [
        *(FIRST, turn("assistant", "HearWrong", reasoning_content="HearGuess", weight=0)),
        *(SECOND, turn("assistant", "SayTwo")),
    ],
    "reasoned call": [
        FIRST,
        turn("assistant", tool_calls=[CALL], reasoning_content="SayWhy"),
        RESULT,
        turn("assistant", "SayDry"),
    ],
}


def spelt_for(name, messages):
    """The messages as each template's own source reads them."""
    spelt = []
    for message in json.loads(json.dumps(messages)):
        message.pop("weight", None)
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning"] = message["reasoning_content"]
        if re.match(r"idefics|llava|smolvlm(?!_v2)", name):
            message["content"] = [{"type": "text", "text": message["content"]}]
        if re.fullmatch(r"deepseekv3(_v\d)?", name):
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.dumps(ARGUMENTS)
        spelt.append(message)
    return spelt


def tokenizer_for(name):
    """With the template's special tokens as single tokens, as its model has them."""
    template = TEMPLATES[name].read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(template)
    written = tokenizer.apply_chat_template(spelt_for(name, CHATS["text"]), tokenize=False)
    tokenizer.add_tokens(
        sorted(set(re.findall(r"<[^<>\s'\"{}%]+>|\[/?[A-Z_]+\]", template + written))), special_tokens=True
    )
    return tokenizer


def runs(ids, mask):
    pairs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [[token for token, _ in run] for is_learned, run in pairs if is_learned]


def learned_runs(sequence):
    return runs(sequence["input_ids"], [label != IGNORED for label in sequence["labels"]])


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.wide) for name in TEMPLATES]
)
def template(request):
    tokenizer = tokenizer_for(request.param)
    return request.param, tokenizer, RowTokenizer(tokenizer, 100_000)


def can_write(theirs, messages):
    """Whether the template takes the chat, and writes its tool call and the remark beside it."""
    try:
        theirs(messages, tokenize=False)
        first_answer = theirs(messages[:2], tokenize=False)
    except Exception:  # the template's own refusal
        return False
    return RESULT not in messages or ("SayOslo" in first_answer and messages[1]["content"] in first_answer)


def check_against_trl(name, chat, answer, masked, prompt):
    """TRL's masks may also take in spaces, and a part of the generation prompt, which `generate` is given."""
    answer, masked = answer.strip(), masked.strip()
    if "reason" in chat and name in ("laguna_training", "laguna_v2_training", "qwen3_5_nothink_training"):
        assert answer.endswith(masked)  # TRL leaves out reasoning that the prompt doesn't ask for, and we learn it
    elif name == "diffusion_gemma_training" and "HearResult" in prompt:
        assert answer == "<|turn>model\n" + masked  # a header that its generation prompt lacks
    else:
        assert masked.endswith(answer)
        assert masked.removesuffix(answer).rstrip() in prompt.rpartition("Hear")[2]


@pytest.mark.parametrize("chat", CHATS)
def test_tokens_and_labels(template, chat):
    name, tokenizer, row_tokenizer = template
    messages = CHATS[chat]
    tools = TOOLS if RESULT in messages else None
    has_masks = bool(re.search(r"{%-? *generation", tokenizer.chat_template))

    def theirs(messages, **options):
        return tokenizer.apply_chat_template(spelt_for(name, messages), tools=tools, **options)

    def ours(messages):
        rows = read_rows([("line 1", {"messages": messages, "tools": tools})], Columns(), Tally())
        return list(row_tokenizer.sequences(rows, Tally()))

    if not can_write(theirs, messages):
        assert tools or chat == "system"
        with pytest.raises(Mistake, match=r"refuses this chat|leaves out (a tool call|the answer)"):
            ours(messages)
        return

    stop_ids = ChatTemplate(tokenizer).stop_token_ids()

    def generated(run):
        """Up to the token at which `generate` would stop. Only the end token may be learned beyond it."""
        length = 1 + next(index for index, token in enumerate(run) if token in stop_ids)
        assert tokenizer.decode(run[length:]).strip() in ("", "</s>")
        return tokenizer.decode(run[:length])

    answers = []
    written = ""
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        *_, sequence = ours(messages[: index + 1])
        run = learned_runs(sequence)[-1]
        answers.append(generated(run))
        want = theirs(messages[: index + 1], return_assistant_tokens_mask=has_masks)
        written += tokenizer.decode(want["input_ids"])
        ids = sequence["input_ids"]
        if name.startswith("glm") and ids != want["input_ids"]:  # the next role's token ends the turn
            assert tokenizer.decode(ids.pop()) == ("<|observation|>" if "tool_calls" in message else "<|user|>")
            run.pop()
        assert ids == want["input_ids"]
        if has_masks:
            masked = tokenizer.decode(runs(ids, want["assistant_masks"])[-1])
            prompt = theirs(messages[:index], add_generation_prompt=True, tokenize=False)
            check_against_trl(name, chat, tokenizer.decode(run), masked, prompt)

    # The whole chat teaches each answer once, as it was taught when it came last.
    assert [generated(run) for sequence in ours(messages) for run in learned_runs(sequence)] == answers
    words = r"Say(?:One|Two|Dry|Oslo|Why|Because|Look)"
    assert sorted(re.findall(words, "".join(answers))) == sorted(set(re.findall(words, written)))
    assert "Hear" not in "".join(answers)


def test_two_answers_in_a_row_of_which_the_first_is_context(template):
    _, tokenizer, row_tokenizer = template
    wrong = turn("assistant", "HearWrong", reasoning_content="HearGuess", weight=0)
    try:
        (sequence,) = row_tokenizer.sequences(
            [("", {"messages": [FIRST, wrong, turn("assistant", "SayTwo")]})], Tally()
        )
    except Mistake as mistake:
        assert "refuses this chat" in str(mistake) and "raise_exception" in tokenizer.chat_template
        return
    (learned,) = map(tokenizer.decode, learned_runs(sequence))
    assert "SayTwo" in learned and "Hear" not in learned


def test_the_end_token_stops_a_model_whose_tokenizer_lacks_the_templates_tokens(template):
    _, tokenizer, _ = template
    plain = byte_tokenizer(tokenizer.chat_template)
    for sequence in RowTokenizer(plain, 100_000).sequences([("", {"messages": CHATS["text"]})], Tally()):
        assert learned_runs(sequence)[-1][-1] == plain.eos_token_id
        assert "Hear" not in "".join(map(plain.decode, learned_runs(sequence)))
        assert sequence["input_ids"].count(plain.bos_token_id) <= 1


@pytest.mark.parametrize("name", ["gemma4", "muse_spark", "qwen2_5"])
def test_results_without_ids_answer_their_own_calls(name):
    def chat(has_ids):
        calls = [{"type": "function", "function": {"name": each, "arguments": ARGUMENTS}} for each in ("rain", "wind")]
        results = [turn("tool", "HearWet"), turn("tool", "HearCalm")]
        if has_ids:
            for number, (call, result) in enumerate(zip(calls, results, strict=True)):
                call["id"] = result["tool_call_id"] = f"id{number}"
        return [FIRST, turn("assistant", tool_calls=calls), *results, turn("assistant", "SayDry")]

    tokenizer = tokenizer_for(name)
    *_, sequence = RowTokenizer(tokenizer, 100_000).sequences([("", {"messages": chat(has_ids=False)})], Tally())
    assert sequence["input_ids"] == tokenizer.apply_chat_template(chat(has_ids=True))["input_ids"]
