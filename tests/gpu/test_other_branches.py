"""The code for GPUs that a plain training run does not reach, on the pretend GPU."""

import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from kernel_calls import counting_kernel_calls
from parity import PP2, STAGE3, TP2, Script, assert_alike, family
from ranks import GPU, run_ranks

from recipes.common.report import peak_flops
from strategies.ops.attention import attend
from strategies.tensors.host_copy import HostCopy
from strategies.tensors.token_map import find_documents
from strategies.trials.kernels import kernel_trial
from trainer_ext import AutoParallelArguments

SMALL = family("llama", num_hidden_layers=2)


def on_pretend_ranks(script, layout, function, folder):
    return run_ranks(2, lambda: function(script.trainer(layout, folder)), device="pretend")


@pytest.mark.parametrize(
    ("compare", "phrase"),
    [
        (lambda random: [(random(4), random(4))], "its results differ"),
        (lambda random: torch.nn.Softmax(dim=3)(random(4)), "a trial raised IndexError"),
    ],
    ids=["wrong", "raising"],
)
def test_a_kernel_that_fails_its_trial_is_not_used(compare, phrase):
    def try_kernel():
        with pytest.warns(UserWarning, match=f"a slower path in place of a kernel: {phrase}"):
            return kernel_trial("a kernel", tolerance=1e-2)(compare)(torch.device("cuda", 0), torch.bfloat16)

    assert run_ranks(1, try_kernel, device="pretend") == [False]


@pytest.mark.parity
@pytest.mark.parametrize("width", [12, 200])
def test_heads_are_widened_for_the_attention_kernel(width):
    def compare():
        inputs = [torch.randn(2, 2, 6, width).to("cuda", torch.bfloat16) for _ in range(3)]
        is_real = torch.arange(6) < torch.tensor([[4], [6]])
        documents = find_documents(is_real, None, is_real, inputs[0].device)
        with counting_kernel_calls() as calls:
            got, want = (attend(*inputs, replace(documents, has_kernel=each), None).float() for each in (True, False))
        assert calls["attention"] == 1
        assert (got - want).norm() < 1e-2 * want.norm()

    run_ranks(1, compare, device=GPU)


@pytest.mark.parity
def test_a_host_copy_waits_for_its_own_event_alone():
    def read():
        labels = torch.arange(3, device="cuda")
        torch.cuda.set_sync_debug_mode("error")  # which allows a wait for an event, and none for a stream
        return HostCopy(labels).get().tolist()

    assert run_ranks(1, read, device=GPU) == [[0, 1, 2]]


def test_a_gpu_of_unknown_speed_has_no_peak():
    def peaks():
        args = SimpleNamespace(device=torch.device("cuda", 0), bf16=True)
        known = peak_flops(args)
        torch.cuda.get_device_name = lambda device: "Unheard Of"
        return known, peak_flops(args)

    assert run_ranks(1, peaks, device="pretend") == [(989e12, None)]


def test_a_pipelines_timeline_is_read_from_events(tmp_path):
    def record(trainer):
        trainer.train()
        return trainer.pipeline_timeline()

    timeline, _ = on_pretend_ranks(SMALL, PP2, record, tmp_path)
    assert [len(jobs) for jobs in timeline.ranks] == [8, 8]
    assert 0 < timeline.idle_share < 1


def test_cuda_graphs_are_refused_for_a_split_model(tmp_path):
    def build():
        with pytest.raises(ValueError, match="a CUDA graph cannot replay"):
            AutoParallelArguments(str(tmp_path), **TP2, torch_compile_mode="reduce-overhead")

    run_ranks(2, build, device="pretend")


def test_a_sharded_model_generates(tmp_path):
    def generate(trainer):
        prompt = torch.tensor([[5, 6, 7]], device=trainer.args.device)
        return trainer.model.eval().generate(prompt, max_new_tokens=3, do_sample=False).tolist()

    (want,) = run_ranks(1, lambda: generate(SMALL.trainer(None, tmp_path)), device="cpu")
    assert on_pretend_ranks(SMALL, STAGE3, generate, tmp_path) == [want] * 2


def test_a_checkpoint_of_the_upstream_trainer_resumes(tmp_path):
    saving = SMALL.but(args={"save_strategy": "steps", "save_steps": 1})
    resuming = SMALL.but(run=lambda trainer: trainer.train(str(tmp_path / "checkpoint-1")).global_step)
    (want,) = run_ranks(1, saving.outcome, None, tmp_path, device="pretend")
    for outcome in run_ranks(2, resuming.outcome, STAGE3, tmp_path / "resumed", device="pretend"):
        assert_alike(outcome["logs"][:2], want["logs"][:2])


class Normalizing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 4, 3, padding=1)
        self.dtypes = set()

    def forward(self, pixel_values, labels):
        normalized = F.group_norm(self.convolution(pixel_values), 2)
        self.dtypes.add(normalized.dtype)
        return {"loss": F.cross_entropy(normalized.mean((2, 3)), labels)}


def test_strips_take_a_group_norm_in_fp32_as_cudas_autocast_does(tmp_path):
    def dtypes(trainer):
        trainer.train()
        return trainer.model.dtypes

    rows = [{"pixel_values": torch.randn(3, 8, 64), "labels": 1}] * 16
    script = Script(Normalizing, rows, {"bf16": True}, extras={"data_collator": transformers.default_data_collator})
    assert on_pretend_ranks(script, TP2, dtypes, tmp_path) == [{torch.float32}] * 2


def test_the_planner_measures_the_gpu_and_its_link():
    def measure():
        from trainer_ext.planner import calibration, planning

        # A CPU would take minutes for these products. `launch` would start ranks without the pretend GPU.
        calibration.matmul = lambda left, right: left
        planning.launch = lambda function, *args, nproc: [function(*args)]
        return planning._measure_here(None)

    device, _ = run_ranks(2, measure, device="pretend")
    assert (device.name, device.is_gpu, device.memory_bytes) == ("Pretend H100", True, 80 * 2**30)


def test_a_run_that_may_restart_joins_over_nccl(tmp_path):
    def backend():
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        agents_store = dist.TCPStore(*address, is_master=os.environ["RANK"] == "0")
        with mock.patch.dict(os.environ, TORCHELASTIC_MAX_RESTARTS="1", TORCHELASTIC_USE_AGENT_STORE="True"):
            AutoParallelArguments(str(tmp_path))
        dist.barrier()
        del agents_store
        return dist.get_backend()

    assert run_ranks(2, backend, device="pretend") == ["nccl"] * 2
