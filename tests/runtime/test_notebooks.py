"""Real kernels: every notebook in notebooks/, and what `launch` promises to code written in cells."""

import nbclient
import nbformat
import pytest
from ranks import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHOWN = {
    "finetune_gpt2": ["tensor 1 x pipeline 2 (1F1B)", "tensor 2 (1% of the weights whole)", "A class can implement "],
    "grpo": ["sharding 2", "held-out reward", "12 + 7 ="],
    "schedules": ["The schedule deadlocks", "pipeline 2 (Mine)"],
    "split_layers": ["tensor 2 (sequence parallel)", "context 2", "tensor 2 (image width)"],
}


def execute(notebook, folder, **options):
    nbclient.execute(notebook, cwd=str(folder), timeout=480, kernel_name="python3", **options)
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.wide
def test_notebook_runs_and_plots(path, tmp_path):
    cells = execute(nbformat.read(path, as_version=4), tmp_path)
    assert any("image/png" in output.get("data", {}) for outputs in cells for output in outputs)
    text = "".join(output.get("text", "") for outputs in cells for output in outputs)
    for line in SHOWN[path.stem]:
        assert line in text
    # Each compares its layouts' losses in a cell, or its rewards, which would have raised.
    assert ("assert after >" if path.stem == "grpo" else "torch.testing.assert_close(") in path.read_text()


def test_launch_from_cells(tmp_path):
    (tmp_path / "plans.py").write_text(
        "from trainer_ext import register\nregister('schedule', 'from_a_module')(['jobs'])"
    )
    sources = [
        """
import torch, plans
from trainer_ext import launch, register
torch.ones(500, 500) @ torch.ones(500, 500)

@register("schedule", "Mine")
def mine():
    return "from a cell"

class Job:
    def run(self, divisor):
        import plans
        from strategies.registry import lookup
        print("working")
        return lookup("schedule", "mine")(), lookup("schedule", "from_a_module"), 1 / divisor
""",
        "launch(Job().run, 0, nproc=2)",
        "launch(Job().run, divisor=2, nproc=2)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    _, failed, worked = execute(notebook, tmp_path, allow_errors=True)

    assert "ZeroDivisionError" in failed[-1].evalue
    assert "1 / divisor" in failed[-1].evalue
    assert "".join(output.get("text", "") for output in worked).count("working") == 2
    assert worked[-1].data["text/plain"] == str([("from a cell", ["jobs"], 0.5)] * 2)
