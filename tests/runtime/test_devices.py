"""GPUs and networks: what is checked and made before training."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from parity import PP2, STAGE3, TP2, Script, tiny_model
from ranks import run_ranks

from trainer_ext import AutoParallelArguments
from trainer_ext.checking.recording import trial_settings
from trainer_ext.runtime import network
from trainer_ext.runtime.process_group import shared_gpu_problems


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_more_ranks_than_gpus_is_refused_before_the_rendezvous(one_gpu, monkeypatch, tmp_path, rank):
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)  # no MASTER_ADDR, so a rendezvous would fail in other words
    with pytest.raises(ValueError, match=r"2 ranks were started on this machine, which has 1 GPU.*use_cpu=True"):
        AutoParallelArguments(str(tmp_path))


@pytest.mark.parametrize(
    ("environment", "use_cpu", "is_refused"),
    [
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0"}, False, True),
        ({"LOCAL_RANK": "1"}, False, True),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, True, False),
        ({"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "0"}, False, False),  # srun --gpus-per-task=1
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "8", "CUDA_VISIBLE_DEVICES": "5"}, False, False),
    ],
)
def test_a_rank_that_sees_only_its_own_gpu_is_not_refused(one_gpu, monkeypatch, environment, use_cpu, is_refused):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert bool(shared_gpu_problems(SimpleNamespace(use_cpu=use_cpu, ddp_backend=None))) == is_refused


def test_check_runs_both_sides_on_the_cpu_where_gpus_are_too_few(one_gpu):
    assert [trial_settings({}, "", nproc, count)["use_cpu"] for nproc in (1, 2) for count in (None, 4)] == [0, 0, 1, 1]


def test_the_gpu_tests_fail_without_a_gpu():
    command = [sys.executable, "-m", "pytest", "--device", "cuda", __file__]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode != 0 and "needs a GPU" in done.stderr


@pytest.mark.parity
def test_a_second_trainer_makes_no_new_group(tmp_path):
    def count_groups():
        counts = []
        for _ in range(2):
            Script(args={"max_steps": 1, "async_save": True}).trainer(STAGE3 | PP2, tmp_path).train()
            counts.append(dist.get_pg_count())
        return counts

    assert all(first == second > 1 for first, second in run_ranks(4, count_groups))


def test_gloo_takes_the_interface_towards_the_other_machines(monkeypatch):
    """Rank 0 is on the master, whose name resolves to loopback there."""

    def choose():
        dist.init_process_group("gloo")
        own = f"192.0.2.{1 + dist.get_rank()}"
        network.address_towards = lambda host: "127.0.0.1" if (host, own) == ("127.0.0.1", "192.0.2.1") else own
        addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": own}
        psutil.net_if_addrs = lambda: {name: [SimpleNamespace(address=each)] for name, each in addresses.items()}
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        network.choose_gloo_interface()
        chosen, os.environ["GLOO_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"], "the user's"
        network.choose_gloo_interface()
        return chosen, os.environ["GLOO_SOCKET_IFNAME"]

    assert run_ranks(2, choose) == [("eth1", "the user's")] * 2
    assert [network.address_towards(host) for host in ("localhost", "")] == ["127.0.0.1", ""]


@pytest.mark.parity
def test_a_failure_of_gloo_names_its_variable(tmp_path):
    def attempt():
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        with pytest.raises(RuntimeError, match="Set GLOO_SOCKET_IFNAME"):
            Script().trainer({}, tmp_path)
        if dist.is_initialized():
            dist.destroy_process_group()

    run_ranks(2, attempt)


@pytest.mark.parity
def test_hub_kernels_are_off_on_every_layout(tmp_path):
    def with_kernels():
        model = tiny_model()
        model.set_use_kernels(True)
        assert model.use_kernels
        return model

    def flags():
        return [Script(with_kernels).trainer(each, tmp_path).model.use_kernels for each in ({}, STAGE3, TP2, PP2)]

    assert run_ranks(2, flags) == [[False] * 4] * 2
