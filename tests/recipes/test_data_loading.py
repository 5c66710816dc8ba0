import errno
import fcntl
import json
import os

import datasets
import pytest
from ranks import run_ranks
from recipe_models import save_tiny_model
from transformers import TrainingArguments

from recipes.common import data as data_module
from recipes.common.data import load_data
from recipes.common.data.cache import cached_table
from recipes.common.mistakes import Mistake
from recipes.common.settings import Settings

TEXTS = [f"row {number}" for number in range(45)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def load(model, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))

    def load(max_steps=1, **settings):
        settings = {"model_name_or_path": model, "max_length": 32} | settings
        return load_data(Settings(**settings), TrainingArguments("out", max_steps=max_steps))

    return load


def texts(data, dataset):
    joined = "".join(data.tokenizer.decode(sequence["input_ids"]) for sequence in dataset)
    return sorted(joined.replace("<s>", "").split("</s>")[:-1])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("source", [{"train_file": "a.txt"}, {"dataset_name": "folder"}])
def test_every_row_is_trained_on_or_held_out(load, tmp_path, source, streaming):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.jsonl").write_text("\n".join(json.dumps({"Text": text}) for text in TEXTS))
    data = load(**source, streaming=streaming, hold_out_every=10, max_eval_rows=3)

    assert isinstance(data.train, datasets.IterableDataset if streaming else datasets.Dataset)
    assert texts(data, data.held_out) == ["row 19", "row 29", "row 9"]
    assert texts(data, data.train) == sorted(set(TEXTS) - {"row 9", "row 19", "row 29"})
    assert not streaming or data.stream_tally.num_rows == 42


def test_a_validation_file_leaves_all_rows_to_training(load, tmp_path):
    (tmp_path / "b.csv").write_text("text\nheld\n")
    data = load(train_file="a.txt", validation_file="b.csv")
    assert (texts(data, data.train), texts(data, data.held_out)) == (sorted(TEXTS), ["held"])


def test_counts_come_back_from_the_cache_and_an_edit_is_noticed(load, tmp_path, capsys):
    rows = [{"prompt": "a", "completion": completion} for completion in ("b", "", "c" * 99)]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):
        assert load(train_file="b.jsonl").held_out is None
        assert capsys.readouterr().out.startswith(
            "Training: 3 rows of b.jsonl, 36 tokens in 2 sequences\n"
            "  1 skipped: empty completion (b.jsonl, line 2)\n"
            "  1 truncated to 32 tokens (b.jsonl, line 3)\n"
        )
    (tmp_path / "b.jsonl").write_text('{"text": "new"}')
    data = load(train_file="b.jsonl")
    assert texts(data, data.train) == ["new"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_prints_its_first_row(load, tmp_path, capsys, streaming):
    rows = [{"prompt": "x" * 99, "completion": "skipped"}, {"prompt": "q\x1b[2J", "completion": "é"}]
    (tmp_path / "b.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for _ in range(2):  # the second time from the cache
        load(train_file="b.jsonl", streaming=streaming)
        assert capsys.readouterr().out.endswith("--- b.jsonl, line 2\n<s>q\\u001b[2J⟦é</s>⟧\n---\n")


def test_one_rank_tokenises_for_all(model, tmp_path):
    def load_and_count():
        datasets.config.HF_DATASETS_CACHE = tmp_path
        calls, tokenised = [], data_module.tokenised
        data_module.tokenised = lambda *args: calls.append(os.getpid()) or tokenised(*args)
        settings = Settings(model_name_or_path=model, sample_data="chat", hold_out_every=0)
        data = load_data(settings, TrainingArguments(str(tmp_path), use_cpu=True))
        return len(calls), list(data.train["input_ids"])

    (first_calls, first_ids), (second_calls, second_ids) = run_ranks(2, load_and_count)
    assert first_calls + second_calls == 1
    assert first_ids == second_ids != []


def test_without_locks_no_table_is_touched_once_it_is_whole(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def slow(path):
        path.write_text("slo")
        found.append(cached_table(tmp_path, lambda other: {"size": other.write_text("fast")}))  # as another node
        return {"size": path.write_text("slow!")}

    monkeypatch.setattr(fcntl, "flock", no_locks)
    (tmp_path / "0.arrow").write_text("left by a writer that was killed")
    (tmp_path / "0.json").write_text('{"num_by')
    found = []
    found.append(cached_table(tmp_path, slow))
    table, summary = found[0]
    assert found[1] == found[0] and (table.read_text(), summary) == ("fast", {"size": 4})
    assert set(tmp_path.glob("*.arrow")) == {table, tmp_path / "0.arrow"}

    table.write_text("cut")
    assert cached_table(tmp_path, lambda path: {"size": path.write_text("again")})[0].read_text() == "again"


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_that_leave_no_sequence_are_an_error(load, tmp_path, streaming):
    (tmp_path / "b.jsonl").write_text(json.dumps({"prompt": "x" * 99, "completion": "y"}))
    with pytest.raises(Mistake, match=r"b\.jsonl leaves nothing to train on"):
        load(train_file="b.jsonl", streaming=streaming)


def test_a_model_that_ignores_positions_is_not_packed(load, tmp_path):
    bloom = save_tiny_model(tmp_path / "bloom", "bloom")
    assert len(load(model_name_or_path=bloom, train_file="a.txt", hold_out_every=0).train) == len(TEXTS)
    with pytest.raises(Mistake, match="In a bloom model, packed documents may attend to each other"):
        load(model_name_or_path=bloom, train_file="a.txt", packing=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_file": "b.txt"}, "b.txt doesn't exist"),
        ({"max_length": 5000}, "Use 2048 or less"),
        ({"streaming": True, "max_steps": -1}, "Set max_steps"),
        ({"model_name_or_path": "./no/such/folder"}, "is neither a model's folder nor"),
        ({"dataset_name": "./no/such/folder"}, "cannot be loaded"),
        ({"max_eval_rows": 10**30}, "max_eval_rows=10* is too large"),
        ({"train_file": "a.txt", "prompt_column": "q", "streaming": True}, "line 1: a row needs"),
    ],
)
def test_mistakes(load, settings, message):
    with pytest.raises(Mistake, match=message):
        load(**settings)
