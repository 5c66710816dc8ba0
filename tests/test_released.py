"""The names, arguments and flags that the user docs show. Programs that follow those docs must keep working."""

import dataclasses
import importlib
import inspect
import subprocess
import sys

import pytest
import torch
from ranks import ROOT

import trainer_ext

NAMES = "AutoParallelArguments AutoParallelTrainer ColumnLinear RowLinear Job Refusal check launch load_lazily plan"
NAMES += " register simulate_schedule"
METHODS = "gather_model generate named_weights pipeline_timeline wait_for_checkpoint"
DEFAULTS = {
    **dict.fromkeys(["tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree"], -1),
    **dict.fromkeys(["virtual_pp_degree", "sep_parallel_degree", "context_parallel_degree"], -1),
    **dict.fromkeys(["sharding", "pipeline_schedule_mode", "pipeline_layers", "sequence_parallel"]),
    **dict.fromkeys(["tensor_parallel_overlap", "fused_grad_accumulation", "amp_master_grad"], True),
    **dict.fromkeys(["tensor_parallel_split_forward", "auto_parallel", "async_save"], False),
    "hybrid_parallel_topo_order": "pp_first",
    "absent_rank_timeout": 30,
}
KEYWORDS = {
    "check": "nproc trainer_class",
    "launch": "nproc",
    "load_lazily": "model_class",
    "plan": "world_size seq_len global_batch device memory_gb ranks_per_node network_gbps precision weights padded "
    "lora_rank lora_target_modules freeze top",
    "register": "replace",
    "simulate_schedule": "num_stages num_micro_batches num_chunks",
}
FLAGS = {
    "check": "--nproc --dry-run --world-size",
    "plan": "--world-size --seq-len --global-batch --device --memory-gb --lora-rank --json --tensor-parallel-degree",
    "schedule": "--stages --micro-batches",
    "train": "--nproc",
}


def test_names_arguments_and_methods():
    assert set(NAMES.split()) <= set(trainer_ext.__all__)
    assert all(hasattr(trainer_ext, name) for name in NAMES.split())
    for name, parameters in KEYWORDS.items():
        assert set(parameters.split()) <= set(inspect.signature(getattr(trainer_ext, name)).parameters), name
    fields = {field.name: field.default for field in dataclasses.fields(trainer_ext.AutoParallelArguments)}
    assert DEFAULTS.items() <= fields.items()
    for method in METHODS.split():
        assert callable(getattr(trainer_ext.AutoParallelTrainer, method))
    assert issubclass(trainer_ext.Refusal, ValueError)


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module("trainer_ext.cli").main([command, "--help"])
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in FLAGS[command].split())


def test_python_m_recipes_finds_a_recipe():
    done = subprocess.run([sys.executable, "-m", "recipes", "gtp2"], capture_output=True, text=True)
    assert "Did you mean gpt2?" in done.stderr


def test_stored_arguments_open():
    """From a checkpoint of format 1, which must keep opening. Never make it anew."""
    args = torch.load(ROOT / "tests" / "fixtures" / "training_args-v1.bin", weights_only=False)
    assert type(args) is trainer_ext.AutoParallelArguments
    assert (args.tensor_parallel_degree, args.sequence_parallel, args.learning_rate) == (2, True, 0.25)
    assert args.to_dict()["hybrid_parallel_topo_order"] == "pp_first"
