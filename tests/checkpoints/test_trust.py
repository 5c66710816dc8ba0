"""A checkpoint is whole and of one run, or it is not used. A run that has gone wrong says so."""

import contextlib
import functools
import logging
import os
import random
import shutil
import threading

import pytest
import torch
import transformers
from parity import ADAMW, PP2, STAGE3, Script, Streamed, text_rows, tiny_model
from ranks import ROOT, run_ranks

from strategies.mesh.collectives import Group
from trainer_ext.checkpoints import claim
from trainer_ext.checkpoints.manifest import open_checkpoint
from trainer_ext.checkpoints.resuming import choose_checkpoint
from trainer_ext.weights.errors import Damaged
from trainer_ext.weights.files import files_in
from trainer_ext.weights.values import read_json

small = functools.partial(tiny_model, num_hidden_layers=2)
SCRIPT = Script(small, args=ADAMW | {"save_strategy": "steps", "save_steps": 1, "max_steps": 2})


def with_args(script=SCRIPT, **args):
    return script.but(args=script.args | args)


@contextlib.contextmanager
def listening():
    said, handler, logger = [], logging.Handler(), logging.getLogger("transformers.trainer_ext")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)


def train(script, folder, resume=None, layout=None):
    """What rank 0 says."""
    with listening() as said:
        script.trainer(layout or {}, folder).train(resume_from_checkpoint=resume)
    return "\n".join(said)


def flip(path, at, bit=0x01):
    data = bytearray(path.read_bytes())
    data[at] ^= bit
    path.write_bytes(data)


def test_one_flipped_bit_anywhere_is_found(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/checkpoint-v2", tmp_path / "checkpoint-1")

    def opened():
        manifest = open_checkpoint(folder, Group())
        return manifest | {"files": manifest["files"] | {"trainer_state.json": "may be edited"}}

    chance, manifest = random.Random(0), opened()
    for name in sorted(set(files_in(folder)) - {"trainer_state.json"}):
        for _ in range(300 if name == "checkpoint.json" else 3):
            where = chance.randrange((folder / name).stat().st_size), 1 << chance.randrange(8)
            flip(folder / name, *where)
            if name == "checkpoint.json":  # where a few flips, as from "e" to "E" in a number, change no meaning
                with contextlib.suppress(Damaged):
                    assert opened() == manifest
            else:
                with pytest.raises(Damaged, match=f"{name} has changed since it was saved"):
                    open_checkpoint(folder, Group())
            flip(folder / name, *where)


def test_damage_is_named_and_the_last_good_checkpoint_is_taken(tmp_path):
    def attempts():
        train(SCRIPT, tmp_path, layout=STAGE3)
        is_first = os.environ["RANK"] == "0"
        for rank in range(2):  # so that each rank finds one
            name = list(read_json(tmp_path / "checkpoint-2/checkpoint.json")["files"])[4 + rank]
            if is_first:
                flip(tmp_path / "checkpoint-2" / name, -3)
            with pytest.raises(ValueError, match=f"{name} has changed"):
                train(SCRIPT, tmp_path, str(tmp_path / "checkpoint-2"), STAGE3)
            said = train(SCRIPT, tmp_path, "auto", STAGE3)
            assert not is_first or (f"{name} has changed" in said and f"from {tmp_path}/checkpoint-1." in said)

    run_ranks(2, attempts)


class Interrupts(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        raise InterruptedError


def test_an_older_runs_checkpoints_never_win(tmp_path):
    def newest():
        return os.path.basename(choose_checkpoint("auto", tmp_path, [], Group()))

    def attempts():
        train(with_args(max_steps=4), tmp_path)
        with pytest.raises(InterruptedError):
            train(SCRIPT.but(extras={"callbacks": [Interrupts()]}), tmp_path)
        with pytest.raises(ValueError, match="checkpoint-4 is of an earlier run"):
            newest()
        train(with_args(max_steps=1, save_total_limit=3), tmp_path)
        assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [f"checkpoint-{n}" for n in (1, 3, 4)]
        assert newest() == "checkpoint-1"
        for name in ("checkpoint.json", "model.safetensors"):
            flip(tmp_path / "checkpoint-1" / name, 30)
            with pytest.raises(ValueError, match=f"{name} .*\n.*checkpoint-4 is of an earlier run"):
                newest()
            flip(tmp_path / "checkpoint-1" / name, 30)
        train(with_args(save_total_limit=1), tmp_path, "auto")
        assert os.listdir(tmp_path) == ["checkpoint-2"]

    run_ranks(1, attempts)


def test_a_resume_says_what_changed_and_refuses_another_model(tmp_path):
    def resume(script, saved):
        return train(with_args(script, save_strategy="no"), tmp_path / "out", str(tmp_path / saved / "checkpoint-1"))

    def lora(alpha):
        return SCRIPT.but(model=functools.partial(small, lora={"target_modules": ["q_proj"], "lora_alpha": alpha}))

    def attempts():
        stream = SCRIPT.but(rows=Streamed(text_rows()))
        for name, script in {"rows": SCRIPT, "stream": stream, "lora": lora(2)}.items():
            train(script, tmp_path / name)
            assert [line for line in resume(script, name).splitlines() if "checkpoint" in line or "chang" in line] == []
        SCRIPT.trainer(None, tmp_path / "upstream").train()
        for phrase, (script, saved) in {
            "learning_rate is 0.01, not 1e-05": (with_args(learning_rate=1e-5), "upstream"),
            "max_steps was 2 and is now 3": (with_args(max_steps=3), "rows"),
            "number of rows was 24 and is now 20": (SCRIPT.but(rows=text_rows(20)), "rows"),
            "a sample of the training data was": (SCRIPT.but(rows=text_rows(seed=1)), "rows"),
            "the stream starts otherwise": (SCRIPT.but(rows=Streamed(text_rows(seed=1))), "stream"),
            "attention_dropout was 0.0": (SCRIPT.but(model=functools.partial(small, dropout=0.1)), "rows"),
        }.items():
            assert phrase in resume(script, saved)
        same_shapes = functools.partial(small, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
        for saved in ("rows", "upstream"):
            with pytest.raises(ValueError, match=r"doesn't fit this model: .*num_attention_heads was 4 and is now 2"):
                resume(SCRIPT.but(model=same_shapes), saved)
        with pytest.raises(ValueError, match="lora_alpha was 2 and is now 4"):
            resume(lora(4), "lora")

    run_ranks(1, attempts)


def test_a_second_live_run_is_refused_before_it_touches_anything(tmp_path):
    def second():
        with pytest.raises(ValueError, match=r"Another run is saving in .*: process \d+ on"):
            train(SCRIPT, tmp_path, "auto", STAGE3)

    first = claim.FolderClaim(tmp_path)
    (tmp_path / "_partial-checkpoint-1").mkdir()
    before = os.listdir(tmp_path)
    run_ranks(2, second)
    assert first.is_held() and len(os.listdir(tmp_path)) == len(before)
    first.release()


def test_claims_of_other_machines_count_while_they_beat(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "BEAT_SECONDS", 0.05)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(claim, "_this_machine", lambda: "far-away.0")
        first = claim.FolderClaim(tmp_path)
    with pytest.raises(ValueError, match="on far-away"):
        claim.FolderClaim(tmp_path)
    monkeypatch.setattr(claim, "SILENCE_SECONDS", 0.2)
    with first._lock:  # frozen
        second = claim.FolderClaim(tmp_path)
    assert second.is_held() and not first.is_held()
    for each in (first, second):
        each.release()
    assert os.listdir(tmp_path) == []


def test_of_runs_that_start_together_one_goes_on(tmp_path):
    start, held, refused = threading.Barrier(4), [], []

    def run():
        start.wait()
        try:
            held.append(claim.FolderClaim(tmp_path))
        except ValueError as error:
            refused.append(error)

    threads = [threading.Thread(target=run) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert (len(held), len(refused)) == (1, 3)
    held[0].release()


class Poisons(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.lm_head.weight.data[3, 3] = torch.nan if args.save_strategy == "steps" else torch.inf


def test_weights_that_are_not_finite_stop_the_run_and_replace_no_checkpoint(tmp_path):
    def with_a_mask():
        model = small()
        model.mask = torch.nn.Parameter(torch.tensor([-torch.inf]))
        return model

    def attempts():
        script = with_args(max_steps=5, save_total_limit=1).but(extras={"callbacks": [Poisons()]})
        for stop, args in ((2, {}), (3, {"save_strategy": "no"}), (5, {"save_strategy": "no", "logging_steps": 9})):
            with listening() as said:
                assert with_args(script, **args).trainer(PP2, tmp_path).train().global_step == stop
            assert os.environ["RANK"] == "1" or sum(f"step {stop}," in x and "no longer finite" in x for x in said) == 1
        assert os.listdir(tmp_path) == ["checkpoint-1"]
        assert "finite" not in train(SCRIPT.but(model=with_a_mask), tmp_path / "mask")

    run_ranks(2, attempts)


def test_an_empty_stream_is_an_error(tmp_path):
    def attempts():
        for layout in (STAGE3, PP2):
            with pytest.raises(ValueError, match="The training data gave no batch"):
                train(SCRIPT.but(rows=Streamed([])), tmp_path, layout=layout)

    run_ranks(2, attempts)
    assert os.listdir(tmp_path) == []
