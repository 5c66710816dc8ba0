"""`save_model`, `trainer-ext export` and the best model, from split models."""

import functools
import json
import os

import pytest
import torch
import transformers
from parity import PP2, STAGE3, TP2, Script, assert_matches_reference, saved_weights, text_rows, tiny_model
from ranks import run_ranks

from trainer_ext.cli import main

pytestmark = pytest.mark.parity
SAVING = {"save_strategy": "steps", "save_steps": 1}
small = functools.partial(tiny_model, num_hidden_layers=2)


def word_tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "word": 1}, unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def assert_same_files(folder, other):
    got, want = saved_weights(folder), saved_weights(other)
    assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj", "down_proj"]}], ids=["full", "lora"])
@pytest.mark.wide(but=["full"])
def test_the_best_model_is_loaded_from_checkpoints_of_weights_alone(lora):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    args = SAVING | best | {"eval_strategy": "steps", "max_steps": 3, "save_only_model": True, "save_total_limit": 1}
    rows = text_rows(8)

    def run(trainer):
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        return [name for name in os.listdir(trainer.args.output_dir) if "checkpoint" in name]

    def checked(trainer):
        assert run(trainer) == ["checkpoint-1"]  # the highest loss, so not the last step's weights
        return trainer.evaluate()["eval_loss"]

    script = Script(functools.partial(small, lora=lora), rows, args, extras={"eval_dataset": rows}, run=checked)
    assert_matches_reference(script, TP2, PP2, STAGE3, {})


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("gpt2", {}, TP2),
        ("mixtral", {"num_local_experts": 3}, STAGE3),
        ("llama", {"lora": {"target_modules": ["v_proj"]}}, PP2),
    ],
    ids=["tied", "fused experts", "lora"],
)
def test_the_command_exports_what_save_model_writes(tmp_path, family, settings, layout):
    model = functools.partial(small, family, **settings)
    script = Script(model, args=SAVING | {"max_steps": 1}, extras=lambda _: {"processing_class": word_tokenizer()})
    run_ranks(2, script.outcome, layout, tmp_path)
    out = tmp_path / "out"
    for size in ("20KB", "5GB", "40KB"):  # each replaces the one before
        main(["export", str(tmp_path / "checkpoint-1"), str(out), "--max-shard-size", size])
        assert_same_files(out, tmp_path / "end")
    assert transformers.AutoTokenizer.from_pretrained(out).vocab["word"] == 1
    if "lora" in settings:
        assert json.loads((out / "adapter_config.json").read_text())["target_modules"] == ["v_proj"]
        return
    assert len(list(out.glob("*.safetensors"))) > 1 and (out / "generation_config.json").exists()
    _, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    with pytest.raises(SystemExit, match="error: There is no checkpoint at"):
        main(["export", str(tmp_path / "checkpoint-2"), str(out)])


def test_a_checkpoint_of_an_unsplit_model_loads_with_from_pretrained(tmp_path):
    run_ranks(2, Script(functools.partial(small, "gpt2"), args=SAVING).outcome, {}, tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2").save_pretrained(tmp_path / "again")
    assert_same_files(tmp_path / "again", tmp_path / "end")


def test_checkpoints_for_the_hub_carry_whole_weights(tmp_path):
    class Offline:
        pushed = ()

        def init_hf_repo(self, *args, **kwargs):
            self.hub_model_id, self.push_in_progress = "nobody/nothing", None

        def _push_from_checkpoint(self, folder):
            self.pushed += (folder,)

        def push_to_hub(self, **kwargs):
            self.pushed += (kwargs["commit_message"],)

    def run(trainer):
        trainer.train()
        trainer.save_model()
        return trainer.pushed

    script = Script(small, args=SAVING | {"push_to_hub": True, "max_steps": 1}, mixin=Offline, run=run)
    assert run_ranks(2, script.outcome, TP2, tmp_path)[0]["returned"] == (str(tmp_path / "checkpoint-1"), "Model save")
    assert_same_files(tmp_path / "checkpoint-1", tmp_path)


def test_no_partial_model_is_written(tmp_path):
    def attempts():
        trainer = Script(small, args={"absent_rank_timeout": 1}).trainer(TP2, tmp_path)
        for model, state in (
            (trainer.model, None),
            (trainer.model.model, dict(trainer.model.model.named_parameters())),
        ):
            with pytest.raises(ValueError, match=r"Call trainer\.save_model\(folder\) on all ranks"):
                model.save_pretrained(tmp_path / "partial", state_dict=state)
        if trainer.is_world_process_zero():
            with pytest.raises(ValueError, match=r"All ranks must call save_model.* ranks \[1\] didn't"):
                trainer.save_model(tmp_path / "partial")
        torch.distributed.barrier()
        assert not (tmp_path / "partial").exists()

        trainer = Script(small, args=SAVING | {"save_only_model": True}).trainer(TP2, tmp_path)
        with pytest.raises(ValueError, match="All ranks must call"):
            trainer.evaluate(text_rows(2)) if trainer.is_world_process_zero() else trainer.train()
        trainer.train()
        with pytest.raises(ValueError, match="holds only weights"):
            trainer.train(resume_from_checkpoint=True)
        with pytest.raises(OSError, match="Rank 0 could not write"):
            trainer.save_model(tmp_path / "checkpoint-1/checkpoint.json")

    run_ranks(2, attempts)
