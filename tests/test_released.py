"""What programs written against a release rely on. Add to these lists; never take from them."""

import dataclasses
import importlib
import inspect
import subprocess
import sys

import pytest
import torch
from parity import Script, assert_matches_reference
from ranks import ROOT

import trainer_ext
from strategies.sharding.base import DataParallel

NAMES = {
    "trainer_ext": "AutoParallelArguments AutoParallelTrainer ColumnLinear RowLinear Job Refusal check launch "
    "load_lazily plan register simulate_schedule",
    "trainer_ext.arguments": "AutoParallelArguments",
    "trainer_ext.cli": "main",
    "strategies.costs": "Device JobCosts Link",
    "strategies.refusal": "Refusal",
    "strategies.registry": "lookup register",
    "strategies.sharding.base": "DataParallel Part Reduction",
    "recipes.common.data": "load_data",
    "recipes.common.images": "ImageSettings load_images",
    "recipes.common.mistakes": "Mistake plain_errors",
    "recipes.common.report": "ending plot_losses",
    "recipes.common.running": "train_and_save",
    "recipes.common.settings": "Settings parse_settings setting",
}
DEFAULTS = {
    **dict.fromkeys(["tensor_parallel_degree", "pipeline_parallel_degree", "sharding_parallel_degree"], -1),
    **dict.fromkeys(["virtual_pp_degree", "sep_parallel_degree", "context_parallel_degree"], -1),
    **dict.fromkeys(["sharding", "pipeline_schedule_mode", "pipeline_layers", "sequence_parallel"]),
    **dict.fromkeys(["tensor_parallel_overlap", "fused_grad_accumulation", "amp_master_grad"], True),
    **dict.fromkeys(["tensor_parallel_split_forward", "auto_parallel", "async_save"], False),
    "hybrid_parallel_topo_order": "pp_first",
    "absent_rank_timeout": 30,
}
PARAMETERS = {
    "check": "model arguments nproc trainer_class arguments_class",
    "launch": "function nproc",
    "load_lazily": "name_or_path model_class",
    "plan": "model world_size seq_len global_batch device memory_gb ranks_per_node network_gbps precision weights "
    "padded lora_rank lora_target_modules freeze top",
    "register": "kind name replace",
    "simulate_schedule": "num_stages num_micro_batches num_chunks",
}
FLAGS = {
    "check": "--nproc --dry-run --world-size",
    "export": "--max-shard-size",
    "plan": "--world-size --seq-len --global-batch --device --memory-gb --lora-rank --json --tensor-parallel-degree",
    "schedule": "--stages --micro-batches",
    "train": "--nproc",
}


def test_names_arguments_and_methods():
    for module, names in NAMES.items():
        assert all(hasattr(importlib.import_module(module), name) for name in names.split()), module
    for name, parameters in PARAMETERS.items():
        assert set(parameters.split()) <= set(inspect.signature(getattr(trainer_ext, name)).parameters), name
    fields = {field.name: field.default for field in dataclasses.fields(trainer_ext.AutoParallelArguments)}
    assert DEFAULTS.items() <= fields.items()
    for method in ("generate", "pipeline_timeline", "wait_for_checkpoint"):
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
    """Saved by the first release, from two ranks. Never make it anew."""
    args = torch.load(ROOT / "tests" / "fixtures" / "training_args-v1.bin", weights_only=False)
    assert type(args) is trainer_ext.AutoParallelArguments
    assert (args.tensor_parallel_degree, args.sequence_parallel, args.learning_rate) == (2, True, 0.25)
    assert args.to_dict()["hybrid_parallel_topo_order"] == "pp_first"


def test_a_sharding_plug_in_of_the_first_release_trains():
    class AllReduceAtTheEnd(DataParallel):
        def begin_step(self):
            assert self.part.loose and self.part.layers and self.topology.mesh["data", "sharding"].size() == 2
            assert self.topology.host.size == self.topology.sharding.size == 2 * self.topology.replica_host.size

        def holds(self, weight):
            return any(weight is each for each in self.part.parameters())

        def before_backward(self, output, *, is_complete, is_last):
            return output

        def run_deferred(self, gradients, *, is_last):
            for _, accumulate in gradients:
                accumulate()

        def finish_step(self):
            for parameter in self.part.parameters():
                self.topology.replicas.all_reduce(parameter.grad).wait()
            return set(self.part.parameters())

    class Registering(Script):
        def trainer(self, layout, folder):
            trainer_ext.register("sharding", "mine")(AllReduceAtTheEnd)
            return super().trainer(layout, folder)

    assert_matches_reference(Registering(), {"sharding": "mine"})
