"""Trains each family on each layout beside one process, and holds the result to the table in docs/limits.md.

With WRITE_FAMILY_TABLE=1 it rewrites the table instead, for a change that is meant.
"""

import os
import re
from pathlib import Path

import pytest
from families import small, small_model
from parity import CP2, PP2, SP2, STAGE3, TP2, assert_alike, assert_same_updates
from ranks import run_ranks

from strategies.refusal import Refusal
from strategies.tensor.experts import has_stacked_experts

PAGE = Path(__file__).parent.parent / "docs" / "limits.md"
LAYOUTS = {"sharding": STAGE3, "tensor": TP2, "sequence": SP2, "context": CP2, "pipeline": PP2}
LAYOUTS["expert"] = {"expert_parallel_degree": 2}
FAMILIES = """
    apertus bart bloom cohere2 deepseek_v2 deepseek_v3 ernie4_5_moe exaone4 falcon gemma3_text gemma3n_text gemma4_text
    glm4 glm4_moe gpt2 gpt_bigcode gpt_neo gpt_oss gptj granitemoe granitemoehybrid jamba lfm2 llama llama4_text mamba2
    minimax_m2 ministral3 mixtral mpt nemotron_h olmo3 olmo_hybrid olmoe opt phi phi3 qwen2_moe qwen3 qwen3_5_moe_text
    qwen3_5_text qwen3_moe qwen3_next qwen4_moe_text qwen4_text seed_oss smollm3 stablelm t5
""".split()  # noqa: SIM905


def attempt(script, layout, folder):
    try:
        return script.outcome(layout, folder)
    except Refusal:
        return None


def read_page():
    """The text before the table, each family's cells, and the text after it. Families with equal cells share a row."""
    before, table, after = re.split(r"<!-- /?families -->", PAGE.read_text(encoding="utf-8"))
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", table, re.MULTILINE)
    return before, {name.strip("`"): cells for names, cells in rows for name in names.split(", ")}, after


def check_row(family, cells):
    cells = " | ".join(cells)
    before, shown, after = read_page()
    if os.environ.get("WRITE_FAMILY_TABLE") != "1":
        assert cells == shown.get(family), "docs/limits.md says otherwise. If this is meant, set WRITE_FAMILY_TABLE=1."
        return
    alike = {}
    for name, each in sorted((shown | {family: cells}).items()):
        alike.setdefault(each, []).append(f"`{name}`")
    header = [f"| model types | {' | '.join(LAYOUTS)} |", "| --- " * (1 + len(LAYOUTS)) + "|"]
    table = "\n".join([*header, *(f"| {', '.join(names)} | {each} |" for each, names in alike.items())])
    PAGE.write_text(f"{before}<!-- families -->\n{table}\n<!-- /families -->{after}", encoding="utf-8")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layout_matches_one_process_or_is_refused(family, tmp_path):
    # Its gradient's norm is over 200, and a full step would blow rounding up.
    script = small(family, {"learning_rate": 0.002} if family == "qwen3_5_moe_text" else None)
    has_experts = any(map(has_stacked_experts, small_model(family).modules()))
    layouts = {name: layout for name, layout in LAYOUTS.items() if has_experts or name != "expert"}
    (want,) = run_ranks(1, script.outcome, None, tmp_path / "twin")
    ranks = run_ranks(2, lambda: {name: attempt(script, layouts[name], tmp_path / name) for name in layouts})
    cells = dict.fromkeys(LAYOUTS, "")
    for name in layouts:
        outcomes = [each[name] for each in ranks]
        cells[name] = "refused" if outcomes == [None, None] else "yes"
        if cells[name] == "yes":
            assert_alike(outcomes, [want, want], where=name)
            assert_same_updates(tmp_path / name, tmp_path / "twin", 1e-3)
    check_row(family, cells.values())
