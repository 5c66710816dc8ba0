"""Each common format of row is recognised with no flag, in JSON, in a table and in Parquet."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from recipes.common.files import ReadingSettings, file_rows
from recipes.common.mistakes import Mistake
from recipes.common.tally import Tally


def turn(role, content="", **extras):
    return {"role": role, "content": content, **extras}


def said(*pairs):
    return [{"from": name, "value": value} for name, value in pairs]


def calling(name, **arguments):
    return turn("assistant", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


Q, A, BAD, SYSTEM = turn("user", "q"), turn("assistant", "a"), turn("assistant", "bad"), turn("system", "s")
CONTEXT = A | {"weight": 0}
TOOL = {"type": "function", "function": {"name": "heat"}}
HEAT = {"name": "heat", "arguments": '{"degrees": 21}'}
CALLED = {"messages": [Q, calling("heat", degrees=21), turn("tool", "ok"), A]}
ALPACA_TEXT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
    "### Instruction:\nSort.\n\n### Input:\n2 1\n\n### Response:\n1 2"
)

# A record, its row, and the columns that get a note.
CASES = {
    "alpaca": ({"instruction": "q", "input": "3 1", "output": "a"}, {"instruction": "q\n\n3 1", "output": "a"}, []),
    "alpaca with text": (
        {"instruction": "q", "input": "", "output": "a", "text": "q a", "system": "s", "id": "7"},
        {"system": "s", "instruction": "q", "output": "a"},
        [],
    ),
    "alpaca with history": ({"instruction": "q", "output": "a", "history": [["q", "a"]]}, {"messages": [Q, A] * 2}, []),
    "dolly": ({"instruction": "q", "context": "c", "response": "a"}, {"instruction": "q\n\nc", "output": "a"}, []),
    "sharegpt": (
        {"system": "s", "conversations": said(("human", "q"), ("gpt", "a"))},
        {"messages": [SYSTEM, Q, A]},
        [],
    ),
    "two system prompts": ({"system": "other", "messages": [SYSTEM, Q, A]}, {"messages": [SYSTEM, Q, A]}, ["system"]),
    "sharegpt with functions": (
        {
            "conversations": said(
                ("human", "q"), ("function_call", json.dumps(HEAT)), ("observation", "ok"), ("gpt", "a")
            ),
            "tools": '[{"name": "heat"}]',
        },
        CALLED | {"tools": [TOOL]},
        [],
    ),
    "openai": (
        {"messages": [Q, turn("assistant", None, tool_calls=[{"function": HEAT}]), turn("tool", "ok"), A]},
        CALLED,
        [],
    ),
    "old openai": (
        {"messages": [Q, turn("assistant", None, function_call=HEAT), turn("function", "ok"), A]},
        CALLED,
        [],
    ),
    "conversational": ({"prompt": [Q, A, Q], "completion": [A]}, {"messages": [Q, CONTEXT, Q, A]}, []),
    "preference": ({"prompt": "q", "chosen": "a", "rejected": "b"}, {"prompt": "q", "completion": "a"}, ["rejected"]),
    "conversational preference": (
        {"prompt": [Q], "chosen": [A], "rejected": [BAD]},
        {"messages": [Q, A]},
        ["rejected"],
    ),
    "repeated prompt": ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, BAD]}, {"messages": [Q, A]}, ["rejected"]),
    "implicit prompt": (
        {"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, BAD]},
        {"messages": [Q, CONTEXT, Q, A]},
        ["rejected"],
    ),
    "implicit text": (
        {"chosen": "Sky: blue", "rejected": "Sky: black"},
        {"prompt": "Sky:", "completion": " blue"},
        ["rejected"],
    ),
    "sharegpt preference": (
        {"conversations": said(("human", "q")), "chosen": said(("gpt", "a"))[0], "rejected": said(("gpt", "b"))[0]},
        {"messages": [Q, A]},
        ["rejected"],
    ),
    "tokens": ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [5, 6]}, []),
    "masked tokens": (
        {"input_ids": [5, 6, 7], "labels": [5, 6, -100], "completion_mask": [0, 1, 1]},
        {"input_ids": [5, 6, 7], "labels": [-100, 6, -100]},
        [],
    ),
    "json as the answer": (
        {"prompt": "q", "completion": json.dumps([A])},
        {"prompt": "q", "completion": json.dumps([A])},
        [],
    ),
    "alpaca's own text": (
        {"instruction": "Sort.", "input": "2 1", "output": "1 2", "text": ALPACA_TEXT},
        {"instruction": "Sort.\n\n2 1", "output": "1 2"},
        [],
    ),
    "a chat's text": (
        {"messages": [Q, A], "text": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\na<|im_end|>"},
        {"messages": [Q, A]},
        [],
    ),
    "completion with a system prompt": (
        {"system": "s", "prompt": "q", "completion": "a", "is_correct": False},
        {"system": "s", "instruction": "q", "output": "a"},
        ["is_correct"],
    ),
    "parts": (
        {
            "messages": [
                turn("user", [{"type": "text", "value": "q"}]),
                turn("assistant", [{"type": "reasoning", "value": "why"}, {"type": "output_text", "text": "a"}]),
            ]
        },
        {"messages": [Q, A | {"reasoning_content": "why"}]},
        [],
    ),
    "arguments encoded twice": (
        {"messages": [Q, turn("assistant", tool_calls=[HEAT | {"arguments": json.dumps(HEAT["arguments"])}])]},
        {"messages": [Q, calling("heat", degrees=21)]},
        [],
    ),
    "a remark and its calls": (
        {"messages": [Q, A, *[turn("tool_call", json.dumps(HEAT))] * 2, turn("tool", "ok"), A]},
        {"messages": [Q, A | {"tool_calls": calling("heat", degrees=21)["tool_calls"] * 2}, turn("tool", "ok"), A]},
        [],
    ),
    "title": ({"text": "t", "title": "A title", "year": "1999"}, {"text": "t"}, ["title", "year"]),
}


@pytest.fixture
def read(tmp_path):
    def read(records, suffix="jsonl", as_pairs=False, **settings):
        path, tally = tmp_path / f"a.{suffix}", Tally()
        names = list(dict.fromkeys(name for record in records for name in record))
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({name: [r.get(name) for r in records] for name in names}), path)
        elif suffix == "csv":
            with path.open("w", newline="") as file:
                cells = [[record.get(name, "") for name in names] for record in records]
                csv.writer(file).writerows(
                    [names, *([x if isinstance(x, str) else json.dumps(x) for x in row] for row in cells)]
                )
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        return [row for _, row in file_rows(str(path), ReadingSettings(**settings), tally, as_pairs)], list(
            tally.counts
        )

    return read


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("case", CASES)
def test_formats(read, case, suffix):
    record, row, left_out = CASES[case]
    assert read([record], suffix) == ([row], [f"with the column {name!r} left out" for name in left_out])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_one_file_may_mix_all_formats(read, suffix):
    records, rows, _ = zip(*CASES.values(), strict=True)
    assert read(records, suffix)[0] == list(rows)


def test_named_columns_keep_their_companions(read):
    record, row, _ = CASES["alpaca"]
    assert read([record], prompt_column="instruction", completion_column="output") == ([row], [])
    assert read([{"system": "s", "chat": [Q, A]}], messages_column="chat") == ([{"messages": [SYSTEM, Q, A]}], [])


def test_parquet_pads_nothing_at_any_depth(read):
    records = [
        {"messages": [Q, calling("heat", to={"degrees": 21})]},
        {"messages": [Q, calling("wait", to={"s": 5}, n=1)]},
    ]
    assert read(records, "parquet")[0] == records


def test_a_null_argument_in_json_is_kept(read):
    records = [{"messages": [Q, calling("heat", degrees=None)]}]
    assert read(records)[0] == records


def test_rows_that_teach_nothing_good_are_skipped(read):
    records = [{"prompt": "q", "completion": "a", "label": label} for label in (True, False)]
    assert read([*records, {"messages": [Q, CONTEXT]}, {"input_ids": [1, 2], "labels": [1, -100]}]) == (
        [{"prompt": "q", "completion": "a"}],
        ["skipped: its label is false", "skipped: no answer from the assistant", "skipped: no token to learn"],
    )


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    "mark", [{"label": False}, {"kto_tag": False}, {"weight": 0}, {"train": "No"}, {"ignore": True}, {"do_train": 0}]
)
def test_a_row_of_any_format_may_be_marked_as_not_to_be_learned(read, mark, suffix):
    records = [record | mark for record, _, _ in CASES.values()]
    rows, (note,) = read([*records, {"text": "t"}], suffix)
    assert rows == [{"text": "t"}] and note.startswith(f"skipped: its {next(iter(mark))} is")


def test_a_label_of_zero_skips_an_answer_and_is_the_class_of_a_text(read):
    assert read([{"text": "t", "label": 0}, {"prompt": "q", "completion": "a", "label": 0}]) == (
        [{"text": "t"}],
        ["with the column 'label' left out", "skipped: its label is 0"],
    )


@pytest.mark.parametrize(
    "key", ["weight", "loss", "train", "loss_weight", "loss_mask", "label", "is_trainable", "shouldTrain", "masked"]
)
def test_a_turn_may_be_marked_as_not_to_be_learned(read, key):
    for no, yes in [(False, True), (0, 1), (0.0, 1.0), ("false", "true"), ("0.00", "1.00")]:
        if key == "masked":
            no, yes = yes, no
        record = {"messages": [Q | {key: yes}, A | {key: no}, Q | {key: no}, A | {key: yes}]}
        assert read([record]) == ([{"messages": [Q, CONTEXT, Q, A]}], [])


def test_turns_with_no_content_and_unknown_keys_get_notes(read):
    chats = [[{"role": "user"}, A], [turn("user", None), A], [Q, turn("assistant", None), Q, A], [Q, A | {"rank": 2}]]
    rows, notes = read([{"messages": chat} for chat in chats])
    assert len(rows) == 2
    assert notes == [
        "skipped: a turn of the user has no content",
        "kept with a turn of the assistant that has no content",
        "with the unknown key 'rank' in a message, which only the chat template may read",
    ]


def both(row_of):
    return {"chosen": row_of("a"), "rejected": row_of("bad")}


def after(*context, **extras):
    return both(lambda answer: {"messages": [*context, turn("assistant", answer)], **extras})


TEXTS = {"chosen": "a", "rejected": "bad"}
ASKED = both(lambda answer: {"instruction": "q", "output": answer})
ASKED_WITH_SYSTEM = both(lambda answer: {"system": "s", "instruction": "q", "output": answer})
PAIRS = {
    "text": ({"prompt": "q", **TEXTS}, both(lambda answer: {"prompt": "q", "completion": answer})),
    "implicit text": (
        {"chosen": "q: a", "rejected": "q: bad"},
        both(lambda answer: {"prompt": "q:", "completion": f" {answer}"}),
    ),
    "implicit text without spaces": (
        {"chosen": "首都是a", "rejected": "首都是bad"},
        both(lambda answer: {"prompt": "首都是", "completion": answer}),
    ),
    "conversational": ({"prompt": [Q], "chosen": [A], "rejected": [BAD]}, after(Q)),
    "implicit": ({"chosen": [Q, A, Q, A], "rejected": [Q, A, Q, BAD]}, after(Q, CONTEXT, Q)),
    "tools and options": (
        {"prompt": [Q], **TEXTS, "tools": [TOOL], "chat_template_kwargs": {"enable_thinking": False}},
        after(Q, tools=[TOOL], chat_template_kwargs={"enable_thinking": False}),
    ),
    "a call in the prompt": (
        {"prompt": CALLED["messages"][:3], **TEXTS},
        after(Q, calling("heat", degrees=21) | {"weight": 0}, turn("tool", "ok")),
    ),
    "a call as the answer": (
        {"prompt": [Q], "chosen": CALLED["messages"][1:], "rejected": [BAD]},
        {"chosen": CALLED, "rejected": {"messages": [Q, BAD]}},
    ),
    "system column": ({"system": "s", "prompt": [Q], **TEXTS}, after(SYSTEM, Q)),
    "system beside whole chats": ({"system": "s", "chosen": [Q, A], "rejected": [Q, BAD]}, after(SYSTEM, Q)),
    "orca": ({"system": "s", "question": "q", **TEXTS}, ASKED_WITH_SYSTEM),
    "distilabel": ({"system": "s", "input": "q", **TEXTS}, ASKED_WITH_SYSTEM),
    "truthy": ({"system": "s", "prompt": "q", **TEXTS}, ASKED_WITH_SYSTEM),
    "argilla": ({"instruction": "q", "chosen_response": "a", "rejected_response": "bad"}, ASKED),
    "stack exchange": ({"question": "q", "response_j": "a", "response_k": "bad"}, ASKED),
    "alpaca": (
        {"instruction": "q", "input": "c", **TEXTS},
        both(lambda answer: {"instruction": "q\n\nc", "output": answer}),
    ),
    "history": ({"instruction": "q", "history": [["q", "a"]], **TEXTS}, after(Q, CONTEXT, Q)),
    "sharegpt": ({"conversations": said(("human", "q")), **TEXTS}, after(Q)),
    "messages": ({"messages": [SYSTEM, Q], "chosen": A, "rejected": BAD}, after(SYSTEM, Q)),
    "ultrafeedback": ({"prompt": "q", "messages": [Q, A], "chosen": [Q, A], "rejected": [Q, BAD]}, after(Q)),
    "prompt beside whole chats": (
        {"prompt": "q", "chosen": [SYSTEM, Q, A, Q, A], "rejected": [SYSTEM, Q, A, Q, BAD]},
        after(SYSTEM, Q, CONTEXT, Q),
    ),
    "ms-swift": ({"messages": [Q, A], "rejected_response": "bad"}, after(Q)),
    "openai": (
        {"input": {"messages": [Q], "tools": [TOOL]}, "preferred_output": [A], "non_preferred_output": [BAD]},
        after(Q, tools=[TOOL]),
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("case", PAIRS)
def test_a_pair_keeps_its_whole_context(read, case, suffix):
    record, pair = PAIRS[case]
    assert read([record], suffix, as_pairs=True) == ([pair], [])
    assert read([record], suffix)[0] == [pair["chosen"]]


def test_a_pair_whose_question_is_not_found(read):
    record = {"ask": "q", **TEXTS}
    with pytest.raises(Mistake, match=r"line 1: .*no prompt.*--prompt_column"):
        read([record], as_pairs=True)
    assert read([record], as_pairs=True, prompt_column="ask") == ([PAIRS["text"][1]], [])
    with pytest.raises(Mistake, match="line 1: a pair needs the columns"):
        read([{"prompt": "q", "chosen": "a"}], as_pairs=True)


def test_a_wide_table_gets_few_notes(read):
    _, notes = read([{"text": "t"} | {f"c{index}": "words" for index in range(500)}] * 2, "csv")
    assert len(notes) == 21 and notes[-1] == "with further columns left out"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, A | {"weight": 0.5}]}, "message 2: the weight is 0.5"),
        ({"messages": [Q, {"role": "assistant", "text": "a"}]}, "message 2: a message needs"),
        ({"messages": [Q, turn("assistant", function_call=HEAT | {"arguments": "{a"})]}, "'arguments' must be JSON"),
        ({"messages": [Q, turn("function_call", '{"a": 1}')]}, "a tool call needs the function's 'name'"),
        ({"messages": [Q, A | {"mask": True}]}, "message 2: the mask is True"),
        ({"messages": [Q, A | {"train_detail": [{"begin_offset": 0}]}]}, "message 2: the train_detail is"),
        ({"messages": [Q, turn("assistant", [{"text": "a", "train": False}])]}, "Mark the whole turn"),
        ({"messages": [Q, A], "loss_mask": [0, 0]}, "'loss_mask' seems to say which parts to learn"),
        ({"messages": [Q, A, Q, A], "labels": [False, True]}, "'labels' seems to say which parts to learn"),
        ({"messages": [Q, A | {"tool_responses": [{"response": 1}]}]}, "holds 'tool_responses'"),
        ({"messages": [turn("user", [{"type": "image", "url": "x"}]), A]}, "a part that is not text"),
        ({"instruction": "Name it.", "text": "A fox ran.", "output": "fox"}, "'text' says more"),
        ({"instruction": "Sort.", "text": "2 1", "output": "1 2"}, "'text' says more"),
        ({"instruction": "Sort.", "text": ALPACA_TEXT, "output": "1 2"}, "'text' says more"),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, BAD]}, "its start differs from the prompt"),
        ({"prompt": "q", "chosen": repr([A]), "rejected": repr([BAD])}, "'chosen' must be JSON"),
        ({"input_ids": [1, 2], "labels": 1}, "'labels' must be a list of whole numbers"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "packed already"),
    ],
)
def test_mistakes(read, record, message):
    with pytest.raises(Mistake, match=f"line 1.*{message}"):
        read([record])
