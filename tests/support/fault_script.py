"""The user's script in the fault tests: `fault_script.py FOLDER LAYOUT_AS_JSON` under a launcher."""

import functools
import json
import os
import sys
import time
from pathlib import Path

import transformers
from parity import ADAMW, Script, text_rows, tiny_model

SCRIPT = Script(
    functools.partial(tiny_model, "gpt2", num_hidden_layers=2, dropout=0.1),
    text_rows(26),
    ADAMW | {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "max_steps": 10},
)


class Progress(transformers.TrainerCallback):
    """Leaves a line for each step, for the test to time its signals by. Waits at a step while `hold-STEP` exists."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_step_begin(self, args, state, control, **kwargs):
        with (self.folder / f"progress-{args.distributed_state.process_index}").open("a") as file:
            print(os.getpid(), state.global_step, file=file)
        while (self.folder / f"hold-{state.global_step}").exists():
            time.sleep(0.01)


def train(folder, layout, resume=None, callbacks=(), **args):
    script = SCRIPT.but(args=SCRIPT.args | args, extras={"callbacks": [Progress(folder), *callbacks]})
    trainer = script.trainer(layout, f"{folder}/out")
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(f"{folder}/end")


if __name__ == "__main__":
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        time.sleep(2 * int(os.environ["RANK"]))  # rank 0 then meets the dead rank's address first
    train(sys.argv[1], json.loads(sys.argv[2]))
