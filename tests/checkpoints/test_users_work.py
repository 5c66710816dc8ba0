"""A save loses nothing of a user's: no file, no override, no edit and no checkpoint. And it keeps no secret."""

import dataclasses
import functools
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from object_store import mount_bucket
from parity import ADAMW, STAGE3, Script, collate, text_rows, tiny_model
from ranks import ROOT, run_ranks

from strategies.mesh.collectives import Group
from trainer_ext import AutoParallelArguments, AutoParallelTrainer
from trainer_ext.checkpoints import folders
from trainer_ext.checkpoints.manifest import open_checkpoint
from trainer_ext.runtime.credentials import without_credentials
from trainer_ext.weights.files import files_in

small = functools.partial(tiny_model, num_hidden_layers=1)
SCRIPT = Script(small, args=ADAMW | {"save_strategy": "steps", "save_steps": 1, "max_steps": 2})
FIXTURES = ROOT / "tests" / "fixtures"


def with_args(script=SCRIPT, **args):
    return script.but(args=script.args | args)


def step_folder(args, state):
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


class WritesFiles(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if args.should_save:
            (step_folder(args, state) / "deep").mkdir(parents=True, exist_ok=True)
            (step_folder(args, state) / "deep" / f"before-{args.seed}").write_text("kept")

    def on_save(self, args, state, control, **kwargs):
        if args.should_save:
            (step_folder(args, state) / f"after-{args.seed}").write_text("kept")


@pytest.mark.parametrize("case", ["async", "bucket", "apart"])
def test_a_users_files_stay_and_an_earlier_saves_go(tmp_path, case):
    out = tmp_path / "out"
    saved = tmp_path / "elsewhere" if case == "apart" else out
    layout = STAGE3 | {"async_save": case == "async", "checkpoint_dir": str(saved)}
    script = SCRIPT.but(extras={"callbacks": [WritesFiles()]})
    run_ranks(1, lambda: with_args(script, seed=1).trainer(None, saved).train() and None)
    (saved / "checkpoint-1/trainer_state.json").unlink()  # as if it was killed
    (saved / "checkpoint-1/optimizer.pt").unlink()

    def run():
        if case == "bucket":
            mount_bucket(out)
        with_args(script, seed=2).trainer(layout, out).train()

    run_ranks(2, run)
    assert sorted(os.listdir(saved)) == ["checkpoint-1", "checkpoint-2"]
    for folder in saved.iterdir():
        listed = open_checkpoint(folder, Group())["files"]
        users = {f"{name}-{seed}" for name in ("deep/before", "after") for seed in (1, 2)}
        assert set(files_in(folder)) == {"checkpoint.json", *listed, *users}
        assert not {"model.safetensors", "optimizer.pt", "scheduler.pt", *users} & listed.keys()


def test_replacing_a_checkpoint_may_be_killed_anywhere(tmp_path, monkeypatch):
    def dying(function):
        def call(*args, **kwargs):
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return function(*args, **kwargs)

        return call

    for moment in itertools.count():
        run_dir = tmp_path / str(moment)
        folder = shutil.copytree(FIXTURES / "checkpoint-v1", run_dir / "checkpoint-1")
        shutil.copytree(FIXTURES / "checkpoint-v2", run_dir / "_partial-checkpoint-1")
        (folder / "notes.txt").touch()
        (folder / "shards/model-00002.safetensors").touch()
        countdown = itertools.count(moment, -1)
        with monkeypatch.context() as patch:
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                folders.recover(run_dir)
                break
            except KeyboardInterrupt:
                pass
        folders.recover(run_dir)
        assert os.listdir(run_dir) == ["checkpoint-1"] and open_checkpoint(folder, Group())["version"] == 2
        assert set(files_in(folder)) == {*files_in(FIXTURES / "checkpoint-v2"), "notes.txt"}
    assert moment > 10


SAVERS = ["save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"]
LOADERS = ["_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state"]


def overriding_everything():
    """Each saver adds a file, and each loader notes the files that it finds."""

    class Overrides(transformers.Trainer):
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                (step_folder(self.args, self.state) / "_save_checkpoint.own").write_text("state")

        def _load_best_model(self):
            super()._load_best_model()
            self.found["_load_best_model"] = []

    def override(name):
        def method(self, folder, *args, **kwargs):
            getattr(super(Overrides, self), name)(folder, *args, **kwargs)
            if name in LOADERS:
                self.found[name] = sorted(path.stem for path in Path(folder).glob("*.own"))
            elif self.args.should_save:
                Path(folder, f"{name}.own").write_text("state")

        setattr(Overrides, name, method)

    for name in SAVERS + LOADERS:
        override(name)
    return Overrides


def assert_overrides_are_called(folder, **settings):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": 1}
    upstreams = dict(vars(transformers.Trainer))
    args = AutoParallelArguments(
        str(folder), use_cpu=True, save_steps=1, disable_tqdm=True, max_steps=2, **best, **STAGE3, **settings
    )
    # Mixed in, as TRL's trainers are.
    cls = type("Mixed", (AutoParallelTrainer, overriding_everything()), {})
    for resume in (False, True):
        trainer = cls(small(), args, collate, text_rows(64), text_rows(2))
        trainer.found = {}
        trainer.train(resume)
        args.max_steps = 3
    everything = sorted([*SAVERS, "_save_checkpoint"])
    assert trainer.found == dict.fromkeys(LOADERS, everything) | {"_load_best_model": []}
    assert dict(vars(transformers.Trainer)) == upstreams


@pytest.mark.parametrize("async_save", [False, True])
def test_overrides_save_and_load_their_own_files(tmp_path, async_save):
    run_ranks(2, assert_overrides_are_called, tmp_path, async_save=async_save)
    assert len(os.listdir(tmp_path)) == 1


def test_a_kill_before_an_override_has_added_its_file_goes_back_a_checkpoint(tmp_path):
    class Adds:
        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            if self.state.global_step == 2:  # what a kill would leave
                shutil.copytree(tmp_path / "out", tmp_path / "killed", ignore=shutil.ignore_patterns("_running-*"))

    def run():
        script = with_args(save_total_limit=1)
        script.but(mixin=Adds).trainer({}, tmp_path / "out").train()
        (trainer := script.trainer({}, tmp_path / "killed")).train("auto")
        return trainer._resumed_folder.name

    assert run_ranks(1, run) == ["checkpoint-1"]


def test_an_override_that_would_save_a_part_for_the_whole_is_refused_at_the_start(tmp_path):
    class ByItself:
        def _save_optimizer_and_scheduler(self, output_dir):
            torch.save(self.optimizer.state_dict(), Path(output_dir, "mine.pt"))

    def run():
        trainer = SCRIPT.but(mixin=ByItself).trainer(STAGE3, tmp_path)
        with pytest.raises(ValueError, match=r"ByItself\._save_optimizer_and_scheduler handles .* call super"):
            trainer.train()
        assert trainer.state.global_step == 0

    run_ranks(2, run)


def test_an_edited_state_is_taken_as_the_upstream_trainer_takes_it(tmp_path):
    def run(layout):
        folder = tmp_path / str(layout)
        with_args(max_steps=2).trainer(layout, folder).train()
        file = folder / "checkpoint-2/trainer_state.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"global_step": 4, "log_history": []}))
        trainer = with_args(max_steps=6).trainer(layout, folder)
        trainer.train(True)
        return [(log["step"], round(log["loss"], 4)) for log in trainer.state.log_history if "loss" in log]

    (want,), (got,) = run_ranks(1, run, None), run_ranks(1, run, {})
    assert got == want and [step for step, _ in got] == [5, 6]


def test_what_a_resume_passes_over_is_moved_aside(tmp_path):
    def contents(name):
        return {file: (tmp_path / name / file).read_bytes() for file in files_in(tmp_path / name)}

    def run():
        script = with_args(max_steps=3, save_total_limit=3)
        script.trainer({}, tmp_path).train()
        (tmp_path / "checkpoint-3/trainer_state.json").write_text("{ a slip")
        (tmp_path / "checkpoint-3/notes.txt").write_text("the good one")
        damaged, later = contents("checkpoint-3"), contents("checkpoint-2")
        script.trainer({}, tmp_path).train("auto")
        again = contents("checkpoint-3")
        script.trainer({}, tmp_path).train(str(tmp_path / "checkpoint-1"))
        assert contents("_passed-over-checkpoint-3") == damaged and contents("_passed-over-checkpoint-3.1") == again
        assert contents("_passed-over-checkpoint-2") == later
        assert contents("checkpoint-3")["notes.txt"] == b"the good one"

    run_ranks(1, run)


@pytest.mark.wide
def test_grpo_keeps_its_model_card_and_its_adaptive_entropy(tmp_path):
    def run():
        import datasets
        from test_export import word_tokenizer

        from trainer_ext import trl

        settings = {"use_adaptive_entropy": True, "entropy_target": 100.0, "max_completion_length": 2, "bf16": False}
        settings |= {"num_generations": 2, "per_device_train_batch_size": 2, "save_steps": 1, "max_steps": 2}
        tokenizer = word_tokenizer()
        tokenizer.pad_token = tokenizer.eos_token = "<unk>"
        rows = datasets.Dataset.from_list([{"prompt": "word"}] * 8)
        coefficients = []
        for resume in (False, True):
            args = trl.GRPOConfig(str(tmp_path), use_cpu=True, async_save=True, **settings)
            trainer = trl.GRPOTrainer(small(), lambda prompts, **_: [0.0, 1.0], args, rows, processing_class=tokenizer)
            coefficients.append(trainer.entropy_coef)
            trainer.train(resume)
            coefficients.append(trainer.entropy_coef)
        return coefficients

    ((start, trained, fresh, resumed),) = run_ranks(1, run)
    assert start == fresh != trained == resumed and (tmp_path / "README.md").exists()


def test_no_secret_is_saved_or_shown(tmp_path):
    secrets = {"hub_token": "made-up-secret", "resume_from_checkpoint": "s3://key:made-up/secret@bucket/run"}

    def run():
        for name, layout in {"whole": {}, "split": STAGE3}.items():
            trainer = with_args(**secrets, max_steps=1).trainer(layout, tmp_path / name)
            trainer.train()
            trainer.save_model()
            assert trainer.args.hub_token == secrets["hub_token"]
        own = dataclasses.dataclass(type("Own", (AutoParallelArguments,), {}))(use_cpu=True, **secrets)
        with pytest.raises(ValueError, match=r"output_dir='s3://bucket/run' is a URL.* checkpoint_dir") as refusal:
            AutoParallelArguments(secrets["resume_from_checkpoint"])
        shown = [show(args) for args in (trainer.args, own) for show in (str, repr, type(args).to_json_string)]
        assert not any("made-up" in text for text in [*shown, str(refusal.value)])

    run_ranks(2, run)
    assert not [name for name in files_in(tmp_path) if b"made-up" in (tmp_path / name).read_bytes()]
    saved = list(tmp_path.rglob("training_args.bin"))
    assert len(saved) == 4
    for file in saved:
        args = torch.load(file, weights_only=False)
        assert (args.hub_token, args.resume_from_checkpoint, args.max_steps) == (None, "s3://bucket/run", 1)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://key:a/b+c@bucket/run@2", "s3://bucket/run@2"),
        ("no sftp://me:p@ss@host:22/run here", "no sftp://host:22/run here"),
        ("https://token@host/run?sig=abc", "https://host/run"),
        ("hdfs://host:9000/run@2", "hdfs://host:9000/run@2"),
        ("abfs://container@account/run", "abfs://container@account/run"),
        ({"eos_token": "</s>", "init": {"token": "abc"}}, {"eos_token": "</s>", "init": {"token": None}}),
    ],
)
def test_only_credentials_are_taken_out(given, shown):
    assert without_credentials(given) == shown
