"""Configurations of DeepSpeed, FSDP and accelerate become the arguments that mean the same, or are refused by key."""

import dataclasses
import json
import math
import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from parity import PP2, STAGE3, Script, assert_alike, assert_same_updates, tiny_model
from ranks import GPU, run_ranks

from trainer_ext import AutoParallelArguments, AutoParallelTrainer, Refusal, load_lazily
from trainer_ext.config.translation import TRANSLATED_FIELDS, translate
from trainer_ext.model.summary import describe

MASTER = {"amp_master_weights": True}
ADAM_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}


@pytest.fixture(autouse=True)
def environment():
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="4"):
        yield


def translated(**given):
    """On two machines of four ranks."""
    changes, _ = translate(given, AutoParallelArguments, 8)
    assert [changes.pop(name) for name in TRANSLATED_FIELDS] == [None] * 4
    return changes


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def section(name, kind, **params):
    return {name: {"type": kind, "params": params}}


HOST = {"device": "cpu", "pin_memory": True}
DEEPSPEED = [
    (zero(0), {}, {"sharding": None}),
    (zero(1, reduce_bucket_size=5e8), {"sharding": "zero1"}, {"sharding": "stage1"}),
    (zero("auto"), {"sharding": "stage2"}, {}),
    (zero(2, offload_optimizer=HOST, offload_param=HOST), {}, {"sharding": "stage2", "offload": "optimizer"}),
    (zero(3, offload_param=HOST), {"offload": "activations"}, {**STAGE3, "offload": "activations,parameters"}),
    (zero(3, offload_param={"device": "none"}), {"sharding": "stage3 offload"}, {**STAGE3, "offload": "optimizer"}),
    (zero(3, mics_shard_size=4), {}, {**STAGE3, "sharding_parallel_degree": 4}),
    ({"bf16": {"enabled": True}, "fp16": {"enabled": "auto", "loss_scale": 0}}, {}, {"bf16": True, "fp16": False}),
    ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {}, {"bf16": True, "fp16": False}),
    ({"gradient_clipping": 0.5, "amp": {"enabled": False}, "_comment": "x"}, {}, {"max_grad_norm": 0.5}),
    (
        {"activation_checkpointing": {"cpu_checkpointing": True}},
        {},
        {"activation_checkpointing": True, "offload": "activations"},
    ),
    ({"train_batch_size": 64}, {"per_device_train_batch_size": 2}, {"gradient_accumulation_steps": 4}),
    (
        {"train_batch_size": 64, "gradient_accumulation_steps": 4, "tensor_parallel": {"autotp_size": 2}},
        {},
        {"gradient_accumulation_steps": 4, "tensor_parallel_degree": 2, "per_device_train_batch_size": 4},
    ),
    (
        section("optimizer", "Adam", lr=3e-4, betas=[0.8, 0.9], eps="auto", weight_decay="auto"),
        {"weight_decay": 0.1},
        {"learning_rate": 3e-4, "adam_beta1": 0.8, "adam_beta2": 0.9, "decay_all_parameters": True},
    ),
    (
        section("optimizer", "AdamW", torch_adam=True),
        {},
        {"learning_rate": 1e-3, "weight_decay": 0.01, "decay_all_parameters": True, **ADAM_DEFAULTS},
    ),
    (
        section("scheduler", "WarmupLR", warmup_min_lr="auto", warmup_max_lr="auto", warmup_num_steps="auto"),
        {"warmup_steps": 0.1, "learning_rate": 0.5},
        {"lr_scheduler_type": "constant_with_warmup", "learning_rate": 0.5, "logarithmic_warmup": True},
    ),
    (
        section("scheduler", "WarmupDecayLR", warmup_type="linear", total_num_steps=5e3),
        {},
        {"lr_scheduler_type": "linear", "learning_rate": 1e-3, "warmup_steps": 1000, "max_steps": 5000}
        | {"logarithmic_warmup": False},
    ),
    (
        section("scheduler", "WarmupCosineLR", warmup_num_steps="auto", total_num_steps="auto"),
        {},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 1e-4}}
        | {"logarithmic_warmup": False},
    ),
]


@pytest.mark.parametrize(("config", "arguments", "want"), DEEPSPEED)
def test_deepspeed(tmp_path, config, arguments, want):
    text = json.dumps(config)
    (tmp_path / "ds.json").write_text(text, encoding="utf-8-sig")
    for each in (config, text, tmp_path / "ds.json", str(tmp_path / "ds.json")):
        assert translated(deepspeed=each, **arguments) == want | MASTER
    assert json.dumps(config) == text


@pytest.mark.parametrize(
    ("given", "want"),
    [
        ({"fsdp": True}, STAGE3),
        ({"fsdp": "full_shard auto_wrap", "fsdp_config": {"fsdp_min_num_params": 1e6}}, STAGE3),
        ({"fsdp": ["shard_grad_op"]}, {"sharding": "stage2"}),
        ({"fsdp": "no_shard"}, {"sharding": None}),
        ({"fsdp": True, "fsdp_config": {"reshard_after_forward": "False"}}, {"sharding": "stage2"}),
        ({"fsdp": "hybrid_shard_zero2"}, {"sharding": "stage2", "sharding_parallel_degree": 4}),
        ({"fsdp": "hybrid_shard", "tensor_parallel_degree": 2}, {**STAGE3, "sharding_parallel_degree": 2}),
        ({"fsdp": "shard_grad_op offload"}, {**STAGE3, "offload": "optimizer,parameters"}),
        (
            {"fsdp": True, "fsdp_config": {"activation_checkpointing": True}, "activation_checkpointing": False},
            {**STAGE3, "activation_checkpointing": True},
        ),
        (
            {"parallelism_config": ParallelismConfig(dp_replicate_size=2, dp_shard_size=2, tp_size=2)},
            {**STAGE3, "sharding_parallel_degree": 2, "tensor_parallel_degree": 2},
        ),
        ({"fsdp": True, "parallelism_config": {"cp_size": 2}}, {**STAGE3, "context_parallel_degree": 2}),
    ],
)
def test_fsdp_and_parallelism_config(given, want):
    assert translated(**given) == want | MASTER


def launch(flags):
    """Sets what accelerate's own launcher would."""
    flags = f"--num_processes 8 --num_machines 1 --main_process_port 0 --mixed_precision no --dynamo_backend no {flags}"
    options = launch_command_parser().parse_args([*flags.split(), "train.py"])
    options.deepspeed_fields_from_accelerate_config = ""
    os.environ.update(
        prepare_deepspeed_cmd_env(options)[1] if options.use_deepspeed else prepare_multi_gpu_env(options)
    )


@pytest.mark.parametrize(
    ("flags", "want"),
    [
        ("--multi_gpu --mixed_precision bf16", {}),
        ("--multi_gpu --dynamo_backend inductor", {"torch_compile_backend": "inductor"}),
        ("--use_fsdp --mixed_precision bf16", {**STAGE3, **MASTER, "bf16": True, "fp16": False}),
        ("--use_fsdp --fsdp_sharding_strategy 4", {**STAGE3, **MASTER, "sharding_parallel_degree": 4}),
        ("--use_fsdp --fsdp_version 2 --fsdp_reshard_after_forward false", {"sharding": "stage2", **MASTER}),
        (
            "--use_fsdp --use_parallelism_config --parallelism_config_dp_shard_size 4 --parallelism_config_cp_size 2",
            {**STAGE3, **MASTER, "sharding_parallel_degree": 4, "context_parallel_degree": 2},
        ),
        ("--use_deepspeed", {"sharding": "stage2", **MASTER}),
        (
            "--use_deepspeed --zero_stage 3 --offload_optimizer_device cpu --offload_param_device none "
            "--gradient_accumulation_steps 4 --gradient_clipping 0.5 --zero3_init_flag true",
            {**STAGE3, **MASTER, "offload": "optimizer", "gradient_accumulation_steps": 4, "max_grad_norm": 0.5},
        ),
        ("--use_deepspeed --deepspeed_config_file ds.json", {"sharding": "stage1", **MASTER}),
    ],
)
def test_accelerate_launch(tmp_path, monkeypatch, flags, want):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text(json.dumps(zero(1)))
    launch(flags)
    assert translated() == want
    assert "true" not in [value for name, value in os.environ.items() if name.startswith("ACCELERATE_USE_")]
    assert translated() == want  # for a second set of arguments


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"deepspeed": zero(4)}, "zero_optimization.stage=4: .* 0, 1, 2, 3"),
        ({"deepspeed": {"gradient_cliping": 1}}, "gradient_cliping=1: we don't know .* Did you mean gradient_clipping"),
        ({"deepspeed": zero(3, zero_quantized_gradients=True)}, "zero_quantized_gradients=True: this is not supported"),
        ({"deepspeed": zero(3, offload_param={"device": "nvme"})}, "offload_param.device='nvme'"),
        ({"deepspeed": zero(3), "sharding": "stage2"}, 'stage=3: .* conflicts with the argument sharding="stage2"'),
        ({"deepspeed": zero(2), "fsdp": True}, "deepspeed and fsdp are both set"),
        ({"fsdp": "full_shard no_shard"}, "conflicts with fsdp: full_shard"),
        ({"deepspeed": {"bf16": {"enabled": True}}, "fp16": True}, "conflicts with the argument fp16=True"),
        ({"deepspeed": {"train_batch_size": 60}}, "train_batch_size=60: .* on 8 replicas make 64"),
        ({"deepspeed": {"gradient_accumulation_steps": 1.5}}, "a whole number"),
        ({"deepspeed": section("optimizer", "OneBitAdam")}, "optimizer: 'OneBitAdam' is not supported"),
        ({"deepspeed": section("optimizer", "AdamW"), "optim": "adafactor"}, 'the argument optim="adafactor"'),
        ({"deepspeed": section("optimizer", "AdamW"), "adam_beta2": 0.95}, "the default of optimizer.params.betas"),
        ({"deepspeed": section("optimizer", "Adam", adam_w_mode=False, weight_decay=0.1)}, "adam_w_mode=false"),
        ({"deepspeed": section("scheduler", "WarmupLR", warmup_min_lr=1e-6)}, "warmup_min_lr=1e-06: this is not"),
        ({"deepspeed": section("scheduler", "WarmupLR"), "lr_scheduler_type": "cosine"}, "conflicts with"),
        ({"deepspeed": section("scheduler", "OneCycle") | zero(5)}, "(?s)2 problems.*OneCycle.*stage=5"),
        ({"deepspeed": '{"bf16": {},}'}, "not valid JSON.* line 1"),
        ({"deepspeed": {"optimizer": "AdamW"}}, "optimizer='AdamW': it must be an object"),
        ({"fsdp": True, "fsdp_config": {"xla": True}}, "xla=True: this is not supported"),
        ({"fsdp_config": {"version": 2}}, "does nothing without fsdp=True"),
        ({"parallelism_config": {"dp_shard_size": 2, "tp_size": 2}}, "need 4 processes, and there are 8"),
    ],
)
def test_refusals_name_the_key(given, message):
    with pytest.raises(Refusal, match=message):
        translated(**given)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("MIXED_PRECISION", "fp8", "mixed_precision='fp8'"), ("USE_MEGATRON_LM", "true", "pass tensor_parallel_degree")],
)
def test_what_the_launcher_may_not_ask_for(name, value, message):
    os.environ[f"ACCELERATE_{name}"] = value
    with pytest.raises(Refusal, match=message):
        translated()


def test_plain_arguments_are_sent_to_ours(tmp_path):
    def build():
        with pytest.raises(Refusal, match=r"hand fsdp to another engine. Use AutoParallelArguments"):
            AutoParallelTrainer(tiny_model(), transformers.TrainingArguments(tmp_path, fsdp=True, use_cpu=True))

    run_ranks(1, build)


def test_a_deepspeed_run_matches_one_process_that_follows_its_conventions(tmp_path):
    config = {
        **zero(3, overlap_comm=True),
        **section("optimizer", "SGD", lr="auto", weight_decay=0.3, momentum=0.5),
        **section("scheduler", "WarmupDecayLR", warmup_max_lr="auto", warmup_num_steps=3, total_num_steps="auto"),
        "train_batch_size": 8,
    }

    def by_hand(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.3, momentum=0.5)
        rates = [0, math.log(2) / math.log(3), 1, 1, 0.5, 0]
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[step]))}

    script = Script(args={"max_steps": 5})
    (want,) = run_ranks(1, script.but(extras=by_hand).outcome, None, tmp_path / "twin")
    for got in run_ranks(2, script.outcome, {"deepspeed": config}, tmp_path / "ours"):
        assert_alike(got, want)
    assert_same_updates(tmp_path / "ours", tmp_path / "twin", 1e-3)


@pytest.mark.wide
@pytest.mark.parametrize("flags", ["--use_fsdp --fsdp_offload_params true", "--use_deepspeed --zero_stage 3"])
def test_the_launchers_engine_never_starts(tmp_path, flags):
    """On a GPU, since accelerate starts none on a CPU."""

    def train():
        launch(flags)
        return Script().outcome({}, tmp_path / "ours")

    (want,) = run_ranks(1, Script().outcome, None, tmp_path / "twin")
    for got in run_ranks(2, train, device=GPU):
        assert_alike(got, want)
    assert_same_updates(tmp_path / "ours", tmp_path / "twin", 1e-3)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.wide(but=["True"])
def test_weights_loaded_in_16_bits_are_trained_in_fp32(tmp_path, is_lazy):
    tiny_model().bfloat16().save_pretrained(tmp_path / "base")
    load = load_lazily if is_lazy else transformers.AutoModelForCausalLM.from_pretrained

    def script(dtype):  # at this rate, no update would survive the rounding to 16 bits
        return Script(lambda: load(tmp_path / "base", dtype=dtype), args={"bf16": True, "learning_rate": 1e-4})

    def train():
        script(torch.float32).outcome(STAGE3, tmp_path / "fp32")
        script(torch.bfloat16).outcome({"fsdp": True}, tmp_path / "bf16")

    run_ranks(2, train)
    (tmp_path / "base").rename(tmp_path / "fp32" / "start")
    assert_same_updates(tmp_path / "bf16", tmp_path / "fp32", 1e-3)


def test_the_table_shows_the_translation_and_what_a_layout_does_not_give(tmp_path):
    def table(layout, micro_batches=4):
        trainer = Script(micro_batches=micro_batches).trainer(layout, tmp_path)
        assert dataclasses.replace(trainer.args).sharding == trainer.args.sharding
        return describe(trainer._get_parallel(), trainer.args)

    (alone,) = run_ranks(1, table, {"deepspeed": zero(2, overlap_comm=True, reduce_bucket_size="auto")})
    assert 'same as     sharding="stage2", amp_master_weights=True\n' in alone
    assert "not needed  zero_optimization.overlap_comm, zero_optimization.reduce_bucket_size\n" in alone
    assert "saves no memory with one process. Start several with `torchrun" in alone
    (idle, busy, sharded), _ = run_ranks(2, lambda: (table(PP2, 1), table(PP2, 2), table(STAGE3)))
    assert "2 stages never all work at once. Set gradient_accumulation_steps to 2 or more" in idle
    assert "note" not in busy + sharded
