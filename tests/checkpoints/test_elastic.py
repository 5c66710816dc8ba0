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


def test_a_launch_is_known_when_none_of_its_first_machines_is_left(tmp_path):
    def marks(attempt, *agents):
        error_file = tmp_path / agents[int(os.environ.get("RANK", 0))] / f"attempt_{attempt}/0/error.json"
        error_file.parent.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHELASTIC_ERROR_FILE"] = str(error_file)
        AutoParallelArguments("out", use_cpu=True)
        import torch.distributed as dist

        return set(launch_marks(Group(dist.group.WORLD) if dist.is_initialized() else Group()))

    (first,) = run_ranks(1, marks, 0, "a")
    assert not first & run_ranks(1, marks, 0, "a")[0]  # a second script in the same attempt
    run_ranks(2, marks, 1, "a", "b")
    assert first & run_ranks(1, marks, 2, "b")[0]
    assert not first & run_ranks(1, marks, 0, "c")[0]


@contextlib.contextmanager
def machine(folder, port, server, url, max_restarts):
    """A torchrun agent with one rank, in a working folder of its own. At the end both are killed."""
    folder.mkdir()
    options = ["--nnodes=1:2", "--nproc-per-node=1", f"--max-restarts={max_restarts}", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=run"]
    options += ["--rdzv-conf=last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=8"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__, str(server.port), url]
    path = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # see docs/clusters.md
    agent = psutil.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
    try:
        yield agent
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*agent.children(recursive=True), agent]:
                process.kill()
        agent.wait()


@pytest.mark.wide
@pytest.mark.parametrize("loses_it_again", [False, True])
def test_a_run_under_torchrun_gains_a_machine(tmp_path, loses_it_again):
    def steps():
        return [json.loads(line) for line in (tmp_path / "steps").read_text().split("\n")[:-1]]

    def wait_for(step, world_size):
        deadline = time.monotonic() + 240
        while [step, world_size] not in steps():
            assert time.monotonic() < deadline and first.poll() is None
            time.sleep(0.05)

    server = S3Server()
    (tmp_path / "steps").touch()
    (tmp_path / "hold-2-1").touch()
    # Gaining a machine doesn't count as a restart.
    start = functools.partial(machine, port=free_port(), server=server, url=server.new_url())
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        first = stack.enter_context(start(tmp_path / "first", max_restarts=int(loses_it_again)))
        wait_for(2, 1)
        if loses_it_again:
            (tmp_path / "hold-6-2").touch()
            with start(tmp_path / "second", max_restarts=1):
                wait_for(6, 2)
            (tmp_path / "hold-6-2").unlink()
        else:
            stack.enter_context(start(tmp_path / "second", max_restarts=0))
        assert first.wait(240) == 0
    alone, together = ([step for step, size in steps() if size == count] for count in (1, 2))
    assert (alone, together) == (
        ([0, 1, 2, 6, 7, 8], [2, 3, 4, 5, 6]) if loses_it_again else ([0, 1, 2], [2, 3, 4, 5, 6, 7, 8])
    )
    run_ranks(1, SCRIPT.outcome, None, tmp_path / "twin")
    assert_same_updates(tmp_path, tmp_path / "twin", 1e-3)


if __name__ == "__main__":
    import transformers

    class Progress(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if args.should_save:
                with Path("../steps").open("a") as file:
                    print([state.global_step, args.world_size], file=file)
            while Path(f"../hold-{state.global_step}-{args.world_size}").exists():
                time.sleep(0.05)

    use_s3(sys.argv[1])
    train(STAGE3 | {"checkpoint_dir": sys.argv[2]}, [Progress()]).save_model("../end")
