"""Files as people save them give the rows of a clean file, or a message with the file, line and cause."""

import csv
import io
import itertools
import json
import random
import tracemalloc
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from recipes.common.files import ReadingSettings, checked_path, decoding, file_rows, json_values, tables
from recipes.common.mistakes import Mistake
from recipes.common.rows import reading
from recipes.common.rows.limits import MAX_ROW_CHARACTERS
from recipes.common.tally import Tally

ROWS = [
    {"prompt": "Café, or “thé”?", "completion": "NA"},
    {"prompt": "Two\nlines", "completion": "null"},
    {"prompt": 'Say "agent"', "completion": "007"},
]
CSV = 'prompt,completion\n"Café, or “thé”?",NA\n"Two\nlines",null\n"Say ""agent""",007\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.csv": (CSV, ROWS),
    "a.jsonl": (JSONL, ROWS),
    "a.json": (json.dumps(ROWS, indent=2, ensure_ascii=False), ROWS),
    "a.txt": ("Le café, le “thé”\nNA\n  007\n", [{"text": "Le café, le “thé”"}, {"text": "NA"}, {"text": "  007"}]),
}
SAVED = {
    "utf-8": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, tally=None, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = file_rows(str(tmp_path / name), ReadingSettings(**settings), tally or Tally())
        return [row for _, row in rows]

    return read


@pytest.mark.parametrize(("name", "saved"), list(itertools.product(CLEAN, SAVED)))
def test_encodings_and_line_ends(read, name, saved):
    text, rows = CLEAN[name]
    assert read(name, SAVED[saved](text)) == rows


@pytest.mark.parametrize(
    "text",
    [
        'prompt;completion\nCafé, or “thé”?;NA\n"Two\nlines";null\nSay "agent";007\n;\n',
        'prompt\tcompletion\nCafé, or “thé”?\tNA\n"Two\nlines"\tnull\nSay "agent"\t007\n',
        'id, Completion ,PROMPT,\n1, NA , "Café, or “thé”?",\n2,null,"Two\nlines",\n3,007,Say "agent",\n',
        "Training set, final\n\n" + CSV,
        "sep=,\nExported by,me\n" + CSV,
        "Text\n" + CSV,
        CSV.replace('"Two', 'prompt,completion\n,\n"Two'),
    ],
    ids=["semicolons", "tabs", "untidy", "title", "details", "title like a column", "joined files"],
)
def test_table_layouts(read, text):
    assert read("a.CSV", text) == ROWS


def test_text_stays_text(read):
    assert read("a.csv", 'text\nHello, world; again\n"  kept "\n"Hi," she said\n') == [
        {"text": "Hello, world; again"},
        {"text": "  kept "},
        {"text": '"Hi," she said'},
    ]
    assert read("a.jsonl", '{"Prompt": 12, "completion": 1.10, "id": 1}\n{"text": true}') == [
        {"prompt": "12", "completion": "1.10"},
        {"text": "true"},
    ]
    assert read("a.csv", "text,kind\nhello,text\n") == [{"text": "hello"}]


def test_named_columns_and_encoding(read):
    content = "Вопрос,Ответ,text\nПривет,Мир,x\n".encode("cp1251")  # noqa: RUF001
    rows = read("a.csv", content, encoding="cp1251", prompt_column="вопрос", completion_column="ответ")
    assert rows == [{"prompt": "Привет", "completion": "Мир"}]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("¿Qué tal? ¡Muy bien!", "cp1252"),
        ("Ça a été déjà créé", "cp1252"),
        ("ação, pão", "cp1252"),
        ("It\u2019s", "cp1252"),
        ("Było gorąco", "cp1250"),
        ("Dışarıda yağmur yağıyor.", "cp1254"),  # noqa: RUF001
        ("Привет, как дела?", "cp1251"),
        ("こんにちは世界", "shift_jis"),
        ("你好世界", "gbk"),
    ],
)
def test_a_short_file_in_a_code_page(read, text, encoding):
    assert read("a.txt", f"{text}\n".encode(encoding)) == [{"text": text}]


@pytest.mark.parametrize("start", ["", "plain\n" * 50_000, "a\x1b[31mb\n", '<meta charset="windows-1251">\n'], ids=len)
def test_utf8_is_read_wherever_its_first_accent_comes(read, start):
    assert read("a.txt", f"{start}é\n")[-1] == {"text": "é"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_character_may_lie_across_the_end_of_what_chardet_reads(read, encoding):
    for shift in range(4):
        text = "x" * shift + "ab 😀😀😀😀 " * 11_000
        assert read("a.txt", text.encode(encoding)) == [{"text": text.strip()}]


def test_a_guess_at_the_encoding_is_noted(read):
    tally = Tally()
    read("a.txt", "Привет\n".encode("cp1251"), tally)
    assert list(tally.counts) == ["file read as cp1251; --encoding overrides that"]


def awkward_texts(generator, count, alphabet):
    return ["a" + "".join(generator.choices(alphabet, k=generator.randrange(8))) + "z" for _ in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_any_json_layout_gives_its_rows(read, monkeypatch, seed):
    generator = random.Random(seed)
    monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", generator.randint(5, 90))
    texts = awkward_texts(generator, 30, [*'{}[]",\\ \n😀', "NaN", '}, {"', "},{"])
    records = [
        {"score": float("nan"), "more": [{"a": 1}, {"b": -float("inf")}], "text": f"{text}}},{{"} for text in texts
    ]
    lines = [json.dumps(record, indent=generator.choice([None, 1])) for record in records]
    for content in ("\n".join(lines), "".join(lines), ",\n".join(lines) + ",", f"[{', '.join(lines)}]"):
        assert read("a.json", content) == [{"text": record["text"]} for record in records]


@pytest.mark.parametrize("separator", ",;\t|")
def test_a_table_that_csv_wrote_comes_back(read, separator):
    texts = awkward_texts(random.Random(0), 400, [*',;|" \n', '""'])
    rows = [{"prompt": f" {a}\n\t", "completion": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]
    writer = csv.DictWriter(content := io.StringIO(), ["prompt", "completion"], delimiter=separator)
    writer.writeheader()
    writer.writerows(rows)
    assert read("a.csv", content.getvalue()) == rows


@pytest.mark.parametrize("seed", range(20))
def test_stray_quotes_in_a_tsv_are_text(read, seed):
    generator = random.Random(seed)
    cells = [generator.choice(['"opens', 'closes 3"', "plain", '"Hi," she said', 'a "b" c']) for _ in range(24)]
    rows = [{"prompt": a, "completion": b} for a, b in zip(cells[::2], cells[1::2], strict=True)]
    assert read("a.tsv", "prompt\tcompletion\n" + "".join("\t".join(row.values()) + "\n" for row in rows)) == rows


def test_quoted_code_in_a_tsv_keeps_its_lines(read):
    content = 'prompt\tcompletion\nq\t"def f():\n\treturn 1"\n'
    assert read("a.tsv", content) == [{"prompt": "q", "completion": "def f():\n\treturn 1"}]


def test_the_limit_counts_characters_and_not_their_escapes(read, monkeypatch):
    for module in (decoding, json_values, tables, reading):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    for character in '字😀"\\':
        for name, spelt in {
            "a.jsonl": lambda text: json.dumps({"text": text}),
            "a.csv": lambda text: 'text\n"' + text.replace('"', '""') + '"',
        }.items():
            assert read(name, spelt(character * 990)) == [{"text": character * 990}]
            with pytest.raises(Mistake, match="over the limit"):
                read(name, spelt(character * 1001))


def test_a_path_matches_however_its_accents_are_stored(tmp_path):
    (tmp_path / "caf\xe9.txt").write_text("a")
    assert checked_path(f"{tmp_path}/cafe\u0301.txt").read_text() == "a"


def test_rows_of_a_text_file(read):
    text = "\none\ntwo \n\n\nthree\n"
    assert [row["text"] for row in read("a.txt", text, sample_by="paragraph")] == ["one\ntwo", "three"]
    assert read("a.txt", text, sample_by="document") == [{"text": "one\ntwo\n\n\nthree"}]


def test_chat_spellings_agree(read):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    other = [{"from": "human", "value": "Hi"}, {"Role": "Assistant", "content": [{"text": "Hello"}]}]
    cell = json.dumps(chat).replace('"', '""')
    assert read("a.jsonl", json.dumps({"messages": other})) == [{"messages": chat}]
    assert read("a.csv", f'id,messages\n1,"{cell}"\n') == [{"messages": chat}]


def test_parquet_with_mixed_formats(tmp_path):
    table = {"Text": ["007", None], "prompt": [None, "a"], "completion": [None, "b"], "id": [1, 2]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    rows = [row for _, row in file_rows(str(tmp_path / "a.parquet"), ReadingSettings(), Tally())]
    assert rows == [{"text": "007"}, {"prompt": "a", "completion": "b"}]


def test_skipped_rows_are_counted(read, tmp_path):
    tally = Tally()
    lines = ['{"text": "a"}', '{"text": null}', '{"text": " "}', '{"messages": []}']
    assert read("a.jsonl", "\n".join(lines), tally) == [{"text": "a"}]
    assert tally.num_rows == 4
    assert tally.lines() == [
        f"2 skipped: empty text ({tmp_path}/a.jsonl, line 2)",
        f"1 skipped: no answer from the assistant ({tmp_path}/a.jsonl, line 4)",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion\na,b\nc, d,e\n", "line 3: the header has 2 cells and this row has 3"),
        ("a.csv", "text,label\nbroken\nline,1\n", "line 2: the header has 2 cells and this row has 1"),
        ("a.csv", 'prompt,completion\na,b\n"open,c\nd,e\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "question,answer\na,b\n", "line 1: a row needs .* Found: 'question', 'answer'"),
        ("a.csv", "body,kind\nhello,text\nbye,image\n", "line 1: a row needs .* Found: 'body', 'kind'"),
        ("a.csv", "text,Text\na,b\n", "line 1: the columns .* have the same name"),
        ("a.csv", "text\n", "no rows to train on"),
        ("a.csv", b"PK\x03\x04....", "application/zip, not plain text"),
        ("a.txt", "{\\rtf1\\ansi Hello}", "rich text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}\n', "line 3: this row is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "b"}\n', "line 2: a row needs .* Found: 'prompt'"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: 'text' holds a list"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* half of a character"),
        ("a.jsonl", '{"messages": [{"role": "asistant", "content": ""}]}', "message 1: the role 'asistant'"),
        ("a.json", '[\n{"text": "a"},\n', "its array is not opened and closed once"),
        ("a.json", '["a"]', "line 1: a row must be an object"),
        ("a.txt", "le café\n".encode("cp1252") + "le thé\n".encode(), "line 1: the byte 0xe9 is not valid utf-8"),
        ("a.txt", "il est déjà allé".encode()[:-1], "line 1: the byte 0xc3 is not valid utf-8"),
        ("a.txt", "thé\n".encode() * 9000 + b"\xe9\n", "line 9001: the byte 0xe9 is not valid utf-8"),
        ("a.txt", "你好世界\n".encode() * 3 + b"a\xff\n", "line 4: the byte 0xff is not valid utf-8"),
        ("a.txt", b"caf\xe9\n" + b"plain\n" * 50_000 + "thé\n".encode(), "line 1: the byte 0xe9"),
        ("a.txt", b"plain\n" * 50_000 + b"caf\xe9\n", "line 50001: the byte 0xe9 .*--encoding cp1252"),
        ("a.parquet", "text\na\n", "not a whole Parquet file"),
        ("a.xlsx", "", "must end in one of .txt"),
    ],
)
def test_broken_files_name_the_place_and_cause(read, name, content, message):
    with pytest.raises(Mistake, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"), [("a.txt", "ok\n"), ("a.csv", 'text\n"'), ("a.jsonl", '{"text": "a"}\n{"text": "')]
)
def test_a_row_over_the_limit_is_refused_before_its_end(read, name, start):
    with pytest.raises(Mistake, match=r"line 2: this row is over the limit of 10,000,000 characters"):
        read(name, start + "x" * (2 * MAX_ROW_CHARACTERS + 100))


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "_CHUNK_CHARACTERS", 5003)  # so that a one-line array comes in chunks
    text = "wörd 😀 " * 60 + "end"
    row = json.dumps({"text": text, "done": True, "score": 1.25})

    def peak_memory(count):
        content = {
            "a.txt": f"{text}\n" * count,
            "a.csv": "text\n" + f"{text}\n" * count,
            "a.jsonl": f"{row}\n" * count,
            "a.json": f"[{','.join([row] * count)}]",
        }[name]
        (tmp_path / name).write_text(content, encoding="utf-8")
        tracemalloc.start()
        try:
            rows = file_rows(str(tmp_path / name), ReadingSettings(), Tally())
            assert sum(row == {"text": text} for _, row in rows) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    decoding.chardet.detect(b"caf\xe9")  # loads its tables
    assert peak_memory(4000) < 1.1 * peak_memory(400)  # both are over what chardet reads
