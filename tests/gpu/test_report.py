"""`python -m benchmarks.gpu_report`, rehearsed on the pretend GPU."""

import json
import subprocess
import sys
import time

import pytest
from ranks import ROOT

from benchmarks.gpu_report import cases
from benchmarks.gpu_report.cases import Case, Journal

pytest.importorskip("triton")

A_FEW = ["--only", "kernels/*", "layouts/packed", "host/waits", "speed/G3/*"]


@pytest.mark.parametrize("chosen", [A_FEW, pytest.param([], marks=pytest.mark.wide)], ids=["a few cases", "all"])
@pytest.mark.timeout(1800)
def test_the_rehearsal_passes(chosen, tmp_path):
    file = tmp_path / "report.json"
    command = ["-m", "benchmarks.gpu_report", "--pretend", "--jobs", "1", "--minutes", "25", "--json", str(file)]
    done = subprocess.run([sys.executable, *command, *chosen], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(file.read_text())["cases"]
    assert {name.partition("/")[0] for name in results} == {"kernels", "layouts", "host", "speed"}
    assert {each["status"] for each in results.values()} == {"passed"}
    assert "| G3 | ours |" in done.stdout


@pytest.mark.wide
def test_dpo_and_grpo_are_rehearsed_on_request(tmp_path):
    pytest.importorskip("trl")
    command = ["-m", "benchmarks.gpu_report", "--pretend", "--json", str(tmp_path / "report.json")]
    done = subprocess.run(
        [sys.executable, *command, "--only", "speed/G[PR]/*"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| GP | ours |" in done.stdout and "| GR | ours |" in done.stdout


def test_the_report_goes_on_after_a_crash_a_hang_and_a_missing_package(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "describe_machine", lambda: "a machine")
    file = tmp_path / "report.json"

    def statuses():
        return [
            (each["status"], each.get("reason", "")[-40:]) for each in json.loads(file.read_text())["cases"].values()
        ]

    journal = Journal(file, time.monotonic() + 100, resumes=False)
    journal.run(Case("crash", lambda attempt: attempt.on_ranks(1, lambda: 1 / 0)))
    assert statuses()[0][0] == "failed" and "division by zero" in statuses()[0][1]
    journal.run(Case("hang", lambda attempt: attempt.on_ranks(1, time.sleep, 100), limit_s=1))
    journal.run(Case("missing", lambda attempt: 1, needs=["no_such_package"]))
    journal.run(Case("fine", lambda attempt: attempt.on_ranks(1, lambda: 7)))
    assert "hung for 1 s" in statuses()[1][1]
    assert statuses()[2:] == [("skipped", "needs no_such_package"), ("passed", "")]
    assert journal.has_failures

    late = Journal(file, time.monotonic(), resumes=True)
    late.run(Case("fine", lambda attempt: 1 / 0))
    late.run(Case("crash", lambda attempt: 1))
    assert late.content["cases"]["fine"]["figures"] == [7]
    assert late.content["cases"]["crash"]["status"] == "skipped"
