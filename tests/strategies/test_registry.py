import os
import subprocess
import sys

import pytest

from strategies import registry
from trainer_ext import register


def test_the_built_ins_are_registered():
    assert {"FThenB", "GPipe", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP", "ZBV"} <= set(registry.names("schedule"))
    assert {"none", "stage1", "stage2", "stage3"} <= set(registry.names("sharding"))
    assert {"column", "row", "sequence_column", "sequence_row", "vocabulary"} <= set(registry.names("layer"))
    assert {"llama", "gpt2"} <= set(registry.names("tensor_plan"))


def test_a_duplicate_needs_replace_and_an_unknown_name_lists_the_known():
    register("tensor_plan", "Doubled")(first := object())
    with pytest.raises(ValueError, match="replace=True"):
        register("tensor_plan", "doubled")(object())
    assert registry.lookup("tensor_plan", "DOUBLED") is first
    register("tensor_plan", "doubled", replace=True)(second := object())
    assert registry.lookup("tensor_plan", "Doubled") is second
    with pytest.raises(ValueError, match=r"no layer named 'diagonal'.*column"):
        registry.lookup("layer", "diagonal")
    with pytest.raises(ValueError, match=r"no kind of plug-in named 'optimizer'.*schedule"):
        register("optimizer", "mine")(object())


def python(code, folder):
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run([sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True)


def test_an_installed_package_adds_its_plug_ins(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from trainer_ext import Job, register\n"
        "register('schedule', 'Mine')(lambda *_: [[Job('forward', 0, 0), Job('backward', 0, 0)]])\n"
    )
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trainer_ext.strategies]\nmine = mine\n")
    result = python("import trainer_ext; print(trainer_ext.simulate_schedule('mine', 1, 1).duration)", tmp_path)
    assert result.stdout == "3.0\n", result.stderr


def test_a_users_own_strategies_module_is_named(tmp_path):
    (tmp_path / "strategies.py").touch()
    assert f"shadowed by {tmp_path / 'strategies.py'}" in python("import trainer_ext", tmp_path).stderr
