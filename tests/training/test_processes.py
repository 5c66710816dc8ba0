"""What user code is told of the processes: they are the replicas."""

import time
from pathlib import Path

import pytest
import torch
from accelerate import utils
from parity import STAGE2, TP2, Script, on_ranks

pytestmark = pytest.mark.parity


def test_the_accelerator_and_the_arguments_count_replicas():
    def told(trainer):
        accelerator, args = trainer.accelerator, trainer.args
        mark = Path(args.output_dir) / "mark"
        with args.main_process_first(local=False):
            is_first = not mark.exists()
            time.sleep(0.1)
            mark.touch()
        with accelerator.split_between_processes(["a", "b", "c"]) as share:
            index = torch.tensor(accelerator.process_index, device=args.device)
            return {
                "count": {accelerator.num_processes, args.world_size, args.dataset_world_size},
                "index": {accelerator.process_index, args.dataset_rank},
                "rank": args.process_index,
                "gathered": accelerator.gather(index).tolist(),
                "share": share,
                "once": {accelerator.is_main_process, args.should_save, trainer.is_world_process_zero(), is_first},
                "last": accelerator.is_last_process,
            }

    assert on_ranks(Script(), TP2 | STAGE2, told, ranks=4) == [
        {"count": {2}, "index": {rank // 2}, "gathered": [0, 1], "share": [["a", "b"], ["c"]][rank // 2]}
        | {"once": {rank == 0}, "last": rank == 3, "rank": rank}
        for rank in range(4)
    ]


def test_accelerates_own_functions_count_replicas_while_the_trainer_runs():
    class Gathers:
        def compute_loss(self, *args, **kwargs):
            one = torch.ones(1, device=self.args.device)
            self.seen = len(utils.gather(one)), utils.gather_object(["a"]), utils.reduce(one, "sum").item()
            return super().compute_loss(*args, **kwargs)

    def train(trainer):
        trainer.train()
        return trainer.seen, utils.gather_object(["a"])

    assert on_ranks(Script(mixin=Gathers, args={"max_steps": 1}), TP2, train) == [((1, ["a"], 1), ["a", "a"])] * 2
