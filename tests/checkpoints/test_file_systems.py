"""Saving where folders cannot be renamed, files cannot be reopened, look-ups are cached, or a commit fails."""

import functools
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from object_store import mount_bucket
from parity import ADAMW, PP2, STAGE3, TP2, Script, saved_weights, tiny_model
from ranks import run_ranks

from trainer_ext.checkpoints import export, folders
from trainer_ext.weights import files

small = functools.partial(tiny_model, num_hidden_layers=2)
SCRIPT = Script(small, args=ADAMW | {"save_strategy": "steps", "save_steps": 1, "max_steps": 3})


def assert_same_weights(folder, other):
    got, want = saved_weights(folder), saved_weights(other)
    assert want and got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


def test_a_bucket_takes_checkpoints_and_models(tmp_path):
    bucket = tmp_path / "bucket"

    def run():
        mount_bucket(bucket)
        SCRIPT.outcome(STAGE3, bucket)
        trainer = SCRIPT.but(args=SCRIPT.args | {"save_total_limit": 1}).trainer(STAGE3, bucket)
        trainer.train(resume_from_checkpoint=str(bucket / "checkpoint-2"))
        trainer._save_checkpoint(trainer.model, None)  # replaces the newest, and so copies
        trainer.save_model(bucket / "end")
        trainer = SCRIPT.but(model=functools.partial(small, seed=1)).trainer(TP2, bucket)
        trainer.train(resume_from_checkpoint=True)
        trainer.save_model(tmp_path / "resumed")

        mount_bucket(tmp_path / "locked", deletes=False)
        trainer = SCRIPT.trainer(STAGE3, tmp_path / "locked")
        with pytest.raises(ValueError, match="cannot be deleted"):
            trainer.train()
        assert trainer.state.global_step == 0

    run_ranks(2, run)
    assert sorted(os.listdir(bucket)) == ["_passed-over-checkpoint-3", "checkpoint-3", "end"]
    assert_same_weights(tmp_path / "resumed", bucket / "end")


def test_a_finished_save_outlives_a_commit_that_fails(tmp_path):
    def run():
        def refuse_the_name(event, arguments):
            is_naming = event in ("os.rename", "os.mkdir") and str(tmp_path / "checkpoint-2") in map(str, arguments)
            if is_naming and is_broken:
                raise OSError(5, "Input/output error")

        is_broken = True
        sys.addaudithook(refuse_the_name)
        with pytest.raises(OSError, match=r"Input/output error.* is whole, and is kept in .*_partial-checkpoint-2"):
            SCRIPT.trainer(PP2, tmp_path).train()
        is_broken = False
        trainer = SCRIPT.trainer(PP2, tmp_path)
        trainer.train(resume_from_checkpoint="auto")
        return trainer._resumed_folder.name

    assert run_ranks(2, run) == ["checkpoint-2"] * 2
    assert sorted(os.listdir(tmp_path)) == [f"checkpoint-{step}" for step in (1, 2, 3)]


def test_a_save_that_was_killed_under_its_own_name_is_no_checkpoint(tmp_path):
    folders.begin_in_place(tmp_path / "checkpoint-1")
    files.write_file(tmp_path / "checkpoint-1/checkpoint.json", [b'{"format": "tra'])
    (tmp_path / "checkpoint-2").mkdir()  # and this was killed at the end of its deletion
    folders.recover(tmp_path)
    assert os.listdir(tmp_path) == []


def test_an_unfinished_save_stays_marked_wherever_its_deletion_is_killed(tmp_path, monkeypatch):
    folder, unlink = tmp_path / "checkpoint-1", os.unlink
    folders.begin_in_place(folder)
    for number in range(20):
        files.write_file(folder / f"{'shards/' * (number % 2)}{number}", [b"part"])

    def unlink_and_die(*args, **kwargs):
        unlink(*args, **kwargs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_and_die)
        for _ in range(21):
            with pytest.raises(KeyboardInterrupt):
                folders.recover(tmp_path)
            assert not folders.holds_save(folder)
    folders.recover(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_cached_failed_look_up_is_refreshed(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    listed = []
    monkeypatch.setattr(os, "listdir", listed.append)
    monkeypatch.setattr(Path, "exists", lambda _: tmp_path in listed)  # as NFS, until the folder is opened
    assert files.becomes_visible(path)


def test_many_ranks_write_a_model_unless_they_share_no_folder(tmp_path):
    script = Script(functools.partial(small, "mixtral", num_local_experts=3))

    def run():
        written, rank = [], os.environ["RANK"]
        export.MAX_SHARD_SIZE = "20KB"

        def watch(event, arguments):
            if event == "open" and "model-0" in str(arguments[0]) and arguments[2] & os.O_WRONLY:
                written.append(str(arguments[0]))
                if "full" in written[-1] and rank == "1":
                    raise OSError(28, "No space left on device")

        sys.addaudithook(watch)
        for name, layout in {"stage3": STAGE3, "pipeline": PP2}.items():
            trainer = script.trainer(layout, tmp_path)
            trainer.save_model(tmp_path / name)
        with pytest.raises(OSError, match=r"Rank 1 could not write .*No space left"):
            trainer.save_model(tmp_path / "full")
        (tmp_path / rank).mkdir()
        os.chdir(tmp_path / rank)
        trainer.save_model("own")
        return sum("stage3" in path for path in written)

    script.model().save_pretrained(tmp_path / "want")
    counts = run_ranks(2, run)
    assert min(counts) > 1 and sum(counts) == len(list(tmp_path.glob("stage3/*.safetensors")))
    for name in ("stage3", "pipeline", "0/own"):
        assert_same_weights(tmp_path / name, tmp_path / "want")
    assert os.listdir(tmp_path / "1") == os.listdir(tmp_path / "full") == []
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stage3", output_loading_info=True)
    assert not any(report.values())
