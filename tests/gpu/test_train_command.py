"""`trainer-ext train` takes the fast path on a GPU, or on the pretend one."""

import json
from unittest import mock

import pytest
from kernel_calls import FAST_KERNELS, counting_kernel_calls
from ranks import GPU, run_ranks
from recipe_models import save_tiny_model

pytest.importorskip("triton")


def train(model, folder, *flags):
    """The llama recipe in bf16, on its own text: Python's language reference. Returns the logs and the calls."""

    def command():
        import datasets

        from trainer_ext import AutoParallelTrainer
        from trainer_ext.cli import main

        datasets.config.HF_DATASETS_CACHE = folder / "cache"
        counts = []
        train = AutoParallelTrainer.train

        def counted_train(*args, **kwargs):
            with counting_kernel_calls() as calls:
                counts.append(calls)
                return train(*args, **kwargs)

        with mock.patch.object(AutoParallelTrainer, "train", counted_train):
            main(["train", "llama", f"--model_name_or_path={model}", f"--output_dir={folder}/out", "--bf16", *flags])
        return counts[0]

    (calls,) = run_ranks(1, command, device=GPU, limit_s=500)
    entries = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    return {key: [each[key] for each in entries if key in each] for key in ("loss", "eval_loss")}, calls


@pytest.mark.parity
def test_a_recipe_calls_each_fast_kernel(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    flags = ["--max_steps=2", "--warmup_steps=0", "--learning_rate=3e-3", "--max_eval_rows=4"]
    logs, calls = train(model, tmp_path, *flags, "--gradient_accumulation_steps=2")
    before, after = logs["eval_loss"]
    assert after < before
    assert calls.keys() == FAST_KERNELS


@pytest.mark.wide
def test_pretrained_smollm2_learns_real_text(tmp_path):
    """It downloads 270 MB. `-s` shows the losses."""
    # Long enough to pack two passages in a row. A row of one has no mask, and goes to torch's plain causal attention.
    flags = ["--max_length=512", "--gradient_accumulation_steps=1", "--max_eval_rows=8"]
    flags += ["--max_steps=4", "--warmup_steps=0", "--logging_steps=1"]
    logs, calls = train("HuggingFaceTB/SmolLM2-135M", tmp_path, *flags)
    print(logs, calls)
    before, after = logs["eval_loss"]
    assert after < before < 4  # random weights would give 10.8
    assert calls.keys() == FAST_KERNELS
