"""Each recipe, end to end, with a tiny model in place of its own."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from accelerate import PartialState
from ranks import DEVICE, free_port, run_ranks
from recipe_models import CHAT_TEMPLATE, byte_tokenizer, save_tiny_model, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerState
from transformers.utils import logging

from recipes.common import report
from recipes.common.files.settings_files import shipped_recipes
from recipes.common.models import load_model
from recipes.common.settings import parse_settings
from recipes.lora import LoraSettings
from trainer_ext import AutoParallelArguments, AutoParallelTrainer

# The ranks that each is written for, and flags that shrink what would not fit a test.
CLUSTERS = {
    "llama2-7b": (2, []),
    "llama2-13b": (8, []),
    "llama3-8b": (4, []),
    "llama3-long": (2, ["--context_parallel_degree", "2"]),
    "llama3-70b": (8, ["--tensor_parallel_degree", "2"]),
    "llama3-70b-qlora": (2, []),
    "qwen3-30b-a3b": (4, ["--expert_parallel_degree", "4"]),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        "gpt2": save_tiny_model(folder / "gpt2", "gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
        "llama": save_tiny_model(folder / "llama", num_hidden_layers=8),
        "mixture": save_tiny_model(folder / "mixture", "qwen3_moe", num_experts=12, moe_intermediate_size=16),
    }


def short_run(model, folder):
    """Flags for a few steps on a few rows."""
    (folder / "rows.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(60)))
    flags = {
        "model_name_or_path": model,
        "train_file": folder / "rows.txt",
        "output_dir": folder / "out",
        "max_length": 48,
        "max_steps": 2,
        "warmup_steps": 0,
        "logging_steps": 1,
        "learning_rate": 3e-3,
    }
    return [f"--{name}={value}" for name, value in flags.items()]


def train(num_ranks, folder, *words):
    def command():
        import datasets
        import transformers.dynamic_module_utils

        from trainer_ext.cli import main

        datasets.config.HF_DATASETS_CACHE = folder / "cache"
        transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
        main(["train", *words])
        assert PartialState().device.type == ("cpu" if "--use_cpu" in words else DEVICE)

    run_ranks(num_ranks, command)
    return history(folder)


def history(folder):
    entries = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    return {key: [each[key] for each in entries if key in each] for entry in entries for key in entry}


def start(folder, *command):
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "PYTHONWARNINGS": "ignore"}
    return subprocess.run(
        [sys.executable, "-m", *command],
        capture_output=True,
        text=True,
        env=environment,
        cwd=folder,
        timeout=300,
    )


def test_the_command_trains_reports_and_saves(models, tmp_path):
    flags = [*short_run(models["gpt2"], tmp_path), "--nproc=2", "--pipeline_parallel_degree=2"]
    done = start(tmp_path, "trainer_ext", "train", "gpt2", *flags)
    assert done.returncode == 0, done.stderr

    logs = history(tmp_path)
    before, after = logs["eval_loss"]
    assert after < before
    assert done.stdout.count(f"held-out loss  {before:.3f} -> {after:.3f}") == 1
    assert len(logs["tokens_per_second"]) == len(logs["peak_memory_gib"]) == 2
    assert min(logs["tokens_per_second"] + logs["peak_memory_gib"]) > 0
    assert {line.split(":")[0] for line in done.stderr.splitlines() if "%|" in line} == {"Training"}
    assert (tmp_path / "out/loss.png").read_bytes().startswith(b"\x89PNG")

    prompt = AutoTokenizer.from_pretrained(tmp_path / "out")("7 squared", return_tensors="pt")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert saved.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 13)

    alone = train(1, tmp_path, "gpt2", *short_run(models["gpt2"], tmp_path))
    assert logs["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-4)
    assert logs["num_input_tokens_seen"] == alone["num_input_tokens_seen"]


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
@pytest.mark.wide
def test_other_launchers(models, tmp_path, launcher):
    if launcher == "torchrun":
        command = ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    else:
        command = [
            "accelerate.commands.launch",
            "--multi_gpu",
            "--num_processes=2",
            f"--main_process_port={free_port()}",
        ]
    done = start(tmp_path, *command, "-m", "recipes", "llama", *short_run(models["llama"], tmp_path))
    assert done.returncode == 0, done.stderr
    assert "replicas 2" in done.stdout
    assert done.stdout.count("Finished at step 2") == 1


@pytest.mark.parity
def test_a_stream(models, tmp_path):
    flags = [*short_run(models["llama"], tmp_path), "--streaming", "--sharding=stage3"]
    before, after = train(2, tmp_path, "llama", *flags)["eval_loss"]
    assert after < before


@pytest.mark.parametrize("layout", ["--sharding=stage3", "--pipeline_parallel_degree=2"])
@pytest.mark.parity
def test_a_run_that_diverges_fails_and_saves_no_model(models, tmp_path, layout):
    flags = [*short_run(models["gpt2"], tmp_path), layout, "--learning_rate=1e30", "--hold_out_every=0"]
    flags += ["--max_steps=4", "--logging_steps=9", "--save_strategy=steps", "--save_steps=1", "--save_total_limit=1"]
    with pytest.raises(AssertionError, match=r"SystemExit: error: .*finite"):
        train(2, tmp_path, "gpt2", *flags, "--gradient_accumulation_steps=1")
    assert [path.name for path in (tmp_path / "out").glob("checkpoint-*")] == ["checkpoint-1"]
    assert not list((tmp_path / "out").glob("*.safetensors"))


@pytest.mark.parametrize(
    ("name", "tflops"), [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("RTX A1000", 0)]
)
def test_the_share_of_peak_arithmetic_is_logged_where_the_peak_is_known(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(report, "time", SimpleNamespace(perf_counter=iter([0.0, 2.0]).__next__))
    args = SimpleNamespace(device=torch.device("cuda"), bf16=True, disable_tqdm=True)
    callback, logs = report.RunReport(report.peak_flops(args)), {"loss": 1.0}
    state = TrainerState(global_step=2, max_steps=9, total_flos=5e15, log_history=[{}])
    callback.on_train_begin(args, state, None)
    state.total_flos += tflops * 1e12
    callback.on_step_end(args, state, None)
    callback.on_log(args, state, None, logs=logs, model=torch.nn.Linear(1, 1))
    assert logs.get("mfu") == (0.5 if tflops else None)


def test_one_save_shows_one_progress_bar(tmp_path):
    def bars_of_a_save():
        titles, tqdm = [], logging.tqdm
        logging.tqdm = lambda *args, **kwargs: titles.append(kwargs.get("desc")) or tqdm(*args, **kwargs)
        args = AutoParallelArguments(str(tmp_path), use_cpu=True, sharding="stage3")
        AutoParallelTrainer(model=tiny_model(), args=args).save_model()
        return titles

    first, second = run_ranks(2, bars_of_a_save)
    assert len(first) <= 1 and not second
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.hidden_size == 32


@pytest.mark.parity
def test_lora_on_chat_saves_an_adapter_that_peft_loads(models, tmp_path):
    flags = [flag for flag in short_run(models["llama"], tmp_path) if "train_file" not in flag]
    flags += ["--max_length=96", "--max_eval_rows=4", "--lora_rank=2", "--lora_target_modules", "v_proj"]
    before, after = train(2, tmp_path, "llama-lora", *flags)["eval_loss"]
    assert after < before

    loaded = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(models["llama"]), tmp_path / "out")
    adapters = [weight for name, weight in loaded.named_parameters() if "lora_B" in name]
    assert [weight.shape for weight in adapters] == [(32, 2)] * 8
    assert all(map(torch.any, adapters))


@pytest.mark.wide
def test_qlora_reaches_the_experts_that_it_is_told_of(models, tmp_path):
    flags = [*short_run(models["mixture"], tmp_path), "--quantization=nf4", "--expert_parallel_degree=2"]
    flags += ["--lora_target_modules", "v_proj", "--lora_target_parameters", "experts.down_proj"]
    train(2, tmp_path, "llama-lora", *flags)
    adapters = peft.load_peft_weights(str(tmp_path / "out"))
    assert [bool(weight.any()) for name, weight in adapters.items() if "experts.lora_B" in name] == [True] * 2


def test_a_frozen_base_keeps_its_dtype_and_the_adapter_is_merged_into_it(tmp_path):
    tiny_model("qwen3").bfloat16().save_pretrained(tmp_path / "base")
    byte_tokenizer(chat_template=None).save_pretrained(tmp_path / "base")
    template = CHAT_TEMPLATE.replace("</s>", "<s>")  # a turn ends in a token that the base doesn't stop at
    (tmp_path / "chat.jinja").write_text(template)
    flags = [flag for flag in short_run(tmp_path / "base", tmp_path) if "train_file" not in flag]
    flags += ["--max_length=96", "--hold_out_every=0", "--bf16", "--use_cpu", "--attn_implementation=eager"]
    flags += [f"--chat_template={tmp_path / 'chat.jinja'}", "--merge_adapter"]
    train(1, tmp_path, "qwen", *flags)

    settings, args = parse_settings(LoraSettings, ["qwen", *flags])
    base = load_model(settings, args, is_frozen=True)
    assert (base.dtype, base.config._attn_implementation) == (torch.bfloat16, "eager")
    assert load_model(settings, args).dtype == torch.float32
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out/merged"), torch.arange(2, 12)[None]
    before, got = base(ids).logits, merged(ids).logits
    want = peft.PeftModel.from_pretrained(base, tmp_path / "out")(ids).logits
    assert (got - want).norm() < 0.1 * (before - want).norm()
    assert AutoTokenizer.from_pretrained(tmp_path / "out/merged").chat_template == template
    assert merged.generation_config.eos_token_id == [1, 0]


@pytest.mark.parametrize("template", ["qwen2_5", "glm4moe", "phi3", "qwen2_5 without its tokens"])
@pytest.mark.wide(but=["glm4moe"])
def test_a_base_model_learns_a_chat_by_heart_and_stops(tmp_path, template):
    tokenizer = byte_tokenizer(chat_template=None)
    if "without" not in template:
        tokenizer.add_tokens(
            ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>"], special_tokens=True
        )
    tokenizer.save_pretrained(tmp_path / "base")
    tiny_model(vocab_size=264, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "four"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    jinja = Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{template.split()[0]}.jinja"
    flags = [*short_run(tmp_path / "base", tmp_path), f"--train_file={tmp_path / 'chat.jsonl'}", "--max_length=256"]
    flags += [f"--chat_template={jinja}", "--max_steps=100", "--learning_rate=0.02", "--gradient_accumulation_steps=1"]
    train(1, tmp_path, "llama", *flags)

    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = saved.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generate(**prompt, max_new_tokens=60)
    assert (
        saved.decode(output[0, prompt["input_ids"].shape[1] :])
        == {
            "qwen2_5": "four<|im_end|>",
            "glm4moe": "\n<think></think>\nfour<|user|>",
            "phi3": "four<|end|>",
            "qwen2_5 without its tokens": "four<|im_end|>\n</s>",
        }[template]
    )


def test_remote_code_runs_only_when_trusted(tmp_path):
    folder = Path(save_tiny_model(tmp_path / "base"))
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    flags = [*short_run(folder, tmp_path), "--hold_out_every=0", "--max_steps=1"]
    with pytest.raises(AssertionError, match="If you trust it, set trust_remote_code"):
        train(1, tmp_path, "llama", *flags)
    assert train(1, tmp_path, "llama", *flags, "--trust_remote_code")["step"][-1] == 1


@pytest.mark.parity
def test_dpo_learns_to_prefer_the_chosen_answers(models, tmp_path):
    rows = [{"prompt": f"{n} is", "chosen": " fine", "rejected": " BAD"} for n in range(40)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [*short_run(models["gpt2"], tmp_path), f"--train_file={tmp_path / 'pairs.jsonl'}", "--sharding=stage3"]
    before, after = train(2, tmp_path, "dpo", *flags, "--gradient_accumulation_steps=1")["eval_loss"]
    assert after < before == pytest.approx(math.log(2))


@pytest.mark.wide
def test_grpo_rewards_the_last_number():
    from recipes.grpo import is_correct

    completions = [" 19\n", "12 + 7 = 19.0.", "19 or 20", "none", "-19", "20-19", [{"content": "It is 1,019"}]]
    assert is_correct(completions, [" 19"] * 6 + ["#### 1019"]) == [1, 1, 0, 0, 0, 1, 1]


@pytest.mark.wide
def test_grpo_trains_on_a_users_questions(models, tmp_path):
    rows = [{"question": f"{n} and one", "solution": f"That is {n + 1}." if n else "Unknown"} for n in range(40)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [*short_run(models["llama"], tmp_path), f"--train_file={tmp_path / 'sums.jsonl'}"]
    flags += ["--prompt_column=question", "--completion_column=solution", "--pipeline_parallel_degree=2"]
    logs = train(2, tmp_path, "grpo", *flags)
    assert len(logs["reward"]) == len(logs["eval_reward"]) == 2
    assert (tmp_path / "out/reward.png").exists() and (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize("name", CLUSTERS)
@pytest.mark.wide(but=["qlora"])
def test_cluster_settings_on_a_tiny_model(models, tmp_path, name):
    num_ranks, shrunk = CLUSTERS[name]
    model = models["mixture" if "--expert_parallel_degree" in shrunk else "llama"]
    flags = [*short_run(model, tmp_path), *shrunk, "--gradient_accumulation_steps=4", "--use_cpu"]
    before, after = train(num_ranks, tmp_path, name, *flags)["eval_loss"]
    assert after < before


def test_every_cluster_setting_is_tested_and_marked():
    texts = {name: path.read_text() for name, path in shipped_recipes().items()}
    assert {name for name, text in texts.items() if "meta-llama/" in text or "30B" in text} == set(CLUSTERS)
    assert all("Not run on GPUs" in texts[name] for name in CLUSTERS)


@pytest.mark.wide
def test_an_impossible_layout_gives_one_message_before_any_model_loads(tmp_path):
    flags = ["--nproc=2", "--tensor_parallel_degree=3", "--model_name_or_path=./none"]
    done = start(tmp_path, "trainer_ext", "train", "gpt2", *flags)
    assert done.returncode == 1
    assert done.stderr.count("tensor_parallel_degree=3") == 1
    assert "Traceback" not in done.stderr
