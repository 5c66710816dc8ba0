"""Each common shape of row is recognised with no flag, in JSON, in a table and in Parquet."""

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

# A record, its row, and the columns that get a note.
CASES = {
    "alpaca": ({"instruction": "q", "input": "3 1", "output": "a"}, {"instruction": "q\n\n3 1", "output": "a"}, []),
    "alpaca with text": (
        {"instruction": "q", "input": "", "output": "a", "text": "q a", "system": "s", "id": "7"},
        {"system": "s", "instruction": "q", "output": "a"},
        ["text"],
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
    "title": ({"text": "t", "title": "A title", "year": "1999"}, {"text": "t"}, ["title"]),
}


@pytest.fixture
def read(tmp_path):
    def read(records, suffix="jsonl", **settings):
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
        return [row for _, row in file_rows(str(path), ReadingSettings(**settings), tally)], list(tally.counts)

    return read


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("case", CASES)
def test_shapes(read, case, suffix):
    record, row, left_out = CASES[case]
    assert read([record], suffix) == ([row], [f"with the column {name!r} left out" for name in left_out])


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_one_file_may_mix_all_shapes(read, suffix):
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
        ({"input_ids": [1, 2], "labels": 1}, "'labels' must be a list of whole numbers"),
        ({"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "packed already"),
    ],
)
def test_mistakes(read, record, message):
    with pytest.raises(Mistake, match=f"line 1.*{message}"):
        read([record])
