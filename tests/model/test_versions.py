"""What keeps a version of torch that nobody tried from training wrongly."""

import re

import pytest
import torch
from parity import STAGE1, STAGE3, Script, assert_refused
from ranks import ROOT

from strategies import compat
from strategies.sharding.replicated import Replicated
from strategies.sharding.sharded import Sharded

pytestmark = pytest.mark.parity


def discard_gradients_after_a_step():
    """What `reset_iter_state` does from torch 2.16 on. There it is the real call."""
    release = Sharded.release

    def faulty(self):
        has_run = self._has_run
        release(self)
        if has_run and torch.__version__ >= "2.16":
            self.part.reset_iter_state()
        elif has_run:
            self.part.zero_grad()

    Sharded.release = faulty


def lose_deferred_gradients():
    run_deferred = Sharded.run_deferred
    Sharded.run_deferred = lambda self, gradients, is_last: run_deferred(self, gradients[1:], is_last=is_last)


def change_a_private_call():
    compat.end_fsdp_iteration = lambda root: root._renamed_since()


def skip_the_hook_after_a_gradient_added_in_place():
    Replicated._on_gradient = lambda self, parameter: None


@pytest.mark.parametrize(
    ("plant", "layout", "outcome"),
    [
        (discard_gradients_after_a_step, STAGE1, "Stage1 came out wrong"),
        (lose_deferred_gradients, STAGE3, "Stage3 came out wrong"),
        (change_a_private_call, STAGE3, "Stage3 raised AttributeError"),
        (skip_the_hook_after_a_gradient_added_in_place, {}, "Replicated came out wrong"),
    ],
)
def test_a_planted_fault_is_refused_before_the_first_update(plant, layout, outcome):
    class Faulty(Script):
        def trainer(self, layout, folder):
            plant()
            return super().trainer(layout, folder)

    assert_refused(Faulty(), layout, outcome, "works with torch 2.11 to 2.16")


def test_only_one_file_reaches_into_torch():
    private = re.compile(r"\b(torch|dist|Tensor)(\.\w+)*\._(?!_)|from torch\S* import .*\b_|_fsdp_state|\._version\b")
    sources = [path for package in ("strategies", "trainer_ext", "recipes") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == ["compat.py"]


def test_the_named_versions_are_those_that_are_tested():
    oldest, newest = (
        re.search(r"torch==(\d+\.\d+)", (ROOT / "requirements" / f"{name}.txt").read_text())[1]
        for name in ("oldest", "newest")
    )
    assert f"{oldest} to {newest}" == compat.TESTED_VERSIONS
    assert f"torch>={oldest}\n" in (ROOT / "setup.cfg").read_text()
