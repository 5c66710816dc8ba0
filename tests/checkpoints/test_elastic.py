"""With `global_batch_size`, a run ends on the same weights however many machines come and go."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
import transformers
from object_store import S3Server, use_s3
from parity import ADAMW, STAGE3, TP2, TRAINING, Script, assert_same_updates, collate, text_rows, tiny_model
from ranks import ROOT, free_port, run_ranks

from strategies.mesh.collectives import Group
from trainer_ext import AutoParallelArguments, AutoParallelTrainer
from trainer_ext.config.global_batch import fit_accumulation
from trainer_ext.runtime.restarts import launch_marks

# 26 rows make 13 micro-batches, so each epoch ends on a short step.
SCRIPT = Script(functools.partial(tiny_model, num_hidden_layers=1), text_rows(26), ADAMW | {"max_steps": 9})


def train(layout, callbacks=()):
    settings = TRAINING | SCRIPT.args | {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1} | layout
    args = AutoParallelArguments("out", global_batch_size=8, **settings)
    trainer = AutoParallelTrainer(SCRIPT.model(), args, collate, SCRIPT.rows, callbacks=list(callbacks))
    trainer.train()
    return trainer


def test_the_global_batch_sets_the_accumulation(tmp_path):
    def run():
        os.chdir(tmp_path)
        counts = []
        for name, layout in {"stage3": STAGE3, "tensor": TP2 | {"gradient_accumulation_steps": 7}}.items():
            (trainer := train(layout | {"save_strategy": "no"})).save_model(tmp_path / name / "end")
            counts.append(trainer.args.gradient_accumulation_steps)
        with pytest.raises(ValueError, match=r"global_batch_size=6 is no multiple of 4.* one of \[1, 3\].* can be 1"):
            AutoParallelArguments("out", global_batch_size=6, per_device_train_batch_size=2, use_cpu=True)
        return counts

    run_ranks(1, SCRIPT.outcome, None, tmp_path / "twin")
    assert run_ranks(2, run) == [[2, 4]] * 2
    for name in ("stage3", "tensor"):
        assert_same_updates(tmp_path / name, tmp_path / "twin", 1e-3)


def test_a_batch_that_cannot_be_had_names_what_can():
    args = AutoParallelArguments("out", global_batch_size=24, per_device_train_batch_size=4, use_cpu=True)
    args.tensor_parallel_degree = 2
    (problem,) = fit_accumulation(args, 8)
    assert "[2, 4, 6, 12]" in problem and "batch_size can be 2" in problem and "batch_size can be 32" in problem
    with pytest.raises(ValueError, match="global_batch_size=0 is impossible"):
        AutoParallelArguments("out", global_batch_size=0, use_cpu=True)
    accumulates = {"gradient_accumulation_kwargs": {"num_steps": 2}}
    for rival in ({"auto_find_batch_size": True}, {"accelerator_config": accumulates}):
        with pytest.raises(ValueError, match="would change the batch that global_batch_size fixes"):
            AutoParallelArguments("out", global_batch_size=8, use_cpu=True, **rival)


def test_a_launch_is_known_when_none_of_its_first_machines_is_left(tmp_path):
    def marks(attempt, *agents):
        error_file = tmp_path / agents[int(os.environ.get("RANK", 0))] / f"attempt_{attempt}/0/error.json"
        error_file.parent.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(error_file)
        AutoParallelArguments("out", use_cpu=True)
        return set(launch_marks(Group(dist.group.WORLD) if dist.is_initialized() else Group()))

    (first,) = run_ranks(1, marks, 0, "a")
    assert not first & run_ranks(1, marks, 0, "a")[0]  # a second script in the same attempt
    run_ranks(2, marks, 1, "a", "b")
    assert first & run_ranks(1, marks, 2, "b")[0]
    assert not first & run_ranks(1, marks, 0, "c")[0]


class Cluster(contextlib.ExitStack):
    """torchrun's agents under `--nnodes 1:2`, with one rank and a working folder each, and their S3 server."""

    def __init__(self, folder, **environment):
        super().__init__()
        self.folder, self.port, self.server = folder, free_port(), S3Server()
        self.callback(self.server.stop)
        self.url = self.server.new_url()
        path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
        self.environment = os.environ | {"PYTHONPATH": path} | environment
        (folder / "steps").touch()

    def start(self, name, max_restarts, patience=1):
        (self.folder / name).mkdir()
        options = ["--nnodes", "1:2", "--nproc-per-node=1", f"--max-restarts={max_restarts}", "--local-addr=127.0.0.1"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}", "--rdzv-id=run"]
        timing = f"last_call_timeout={patience},keep_alive_interval=1,keep_alive_max_attempt=8"
        options += [f"--rdzv-conf=is_host={name == 'first'},{timing}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, str(self.server.port), self.url]
        with (self.folder / name / "log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            agent = psutil.Popen(command, cwd=self.folder / name, env=self.environment, **streams)
        self.callback(self.kill, agent)
        return agent

    def kill(self, agent):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*agent.children(recursive=True), agent]:
                process.kill()
        agent.wait()

    def log(self, name="first"):
        return (self.folder / name / "log").read_text()

    def steps_on(self, world_size):
        lines = (self.folder / "steps").read_text().split("\n")[:-1]
        return [step for step, size in map(json.loads, lines) if size == world_size]

    def hold_at(self, step, world_size):
        (self.folder / f"hold-{step}-{world_size}").touch()

    def wait_for(self, step, world_size):
        deadline = time.monotonic() + 240
        while step not in self.steps_on(world_size):
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.05)

    def assert_ends_as_an_unbroken_run(self, agent):
        assert agent.wait(240) == 0, self.log()
        run_ranks(1, SCRIPT.outcome, None, self.folder / "twin")
        assert_same_updates(self.folder, self.folder / "twin", 1e-3)


@pytest.mark.wide
def test_a_run_under_torchrun_gains_a_machine(tmp_path):
    # Without that variable, torchrun's late agent never starts its ranks. Gaining a machine counts as no restart.
    with Cluster(tmp_path, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1") as cluster:
        cluster.hold_at(2, 1)
        first = cluster.start("first", max_restarts=0)
        cluster.wait_for(2, 1)
        cluster.start("second", max_restarts=0)
        cluster.assert_ends_as_an_unbroken_run(first)
    assert (cluster.steps_on(1), cluster.steps_on(2)) == ([0, 1, 2], [2, 3, 4, 5, 6, 7, 8])
    assert "joins this run later" not in cluster.log()


@pytest.mark.wide
@pytest.mark.parametrize("order", [("first", "second"), ("second", "first")], ids=["rank 1", "rank 0"])
def test_a_run_under_torchrun_loses_a_machine(order, tmp_path):
    """The first holds the rendezvous. Ranks go by the order in which the agents were started."""
    with Cluster(tmp_path) as cluster:
        cluster.hold_at(6, 2)
        agents = {name: cluster.start(name, max_restarts=1, patience=15) for name in order}
        cluster.wait_for(6, 2)
        assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in cluster.log(order[0])  # which rank 0 says
        cluster.kill(agents["second"])
        cluster.assert_ends_as_an_unbroken_run(agents["first"])
    assert (cluster.steps_on(2), cluster.steps_on(1)) == ([0, 1, 2, 3, 4, 5, 6], [6, 7, 8])


if __name__ == "__main__":

    class Progress(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if args.should_save:
                with Path("../steps").open("a") as file:
                    print([state.global_step, args.world_size], file=file)
            while Path(f"../hold-{state.global_step}-{args.world_size}").exists():
                time.sleep(0.05)

    use_s3(sys.argv[1])
    train(STAGE3 | {"checkpoint_dir": sys.argv[2]}, [Progress()]).save_model("../end")
