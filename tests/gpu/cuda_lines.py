"""Fails if a line that only a GPU reaches is not run on the pretend GPU. `make test-gpu-lines` starts it.

It finds those lines by reading the source: a branch counts if its condition rules it out on a CPU. Arguments
replace the tests that it runs.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

ROOT = Path(__file__).parents[2]
PACKAGES = ("strategies", "trainer_ext", "recipes")
TESTS = ["tests/gpu", "-m", "not wide and not cuda", "--ignore=tests/gpu/test_report.py"]  # those of `make test`

# Lines that the pretend GPU cannot run, by "file:function" and with the reason. Today there are none.
CANNOT_RUN = {}

# Conditions, as `ast.unparse` writes them.
FALSE_ON_CPU = re.compile(
    r".* == 'cuda'|.* != 'cpu'|.*\.is_cuda|is_gpu|has_gpus|is_fused|aligns_rows|.*\.has_kernel"
    r"|(has_wide_products|has_fused_loss|has_varlen_attention|torch\.cuda\.is_available)\(.*\)"
    r"|self\._(event|down) is not None"
)
TRUE_ON_CPU = re.compile(r".* != 'cuda'|.* == 'cpu'|.* in \('cpu'.*\)|.*\.is_cpu|stream is None")
NAMES_GPU = re.compile(r"torch\.(cuda|accelerator)\.|'cuda'|\.is_cuda|pin_memory[(=]")
FOR_GPUS_ALONE = re.compile(r"kernel_trial\(.*|triton\.jit")  # decorators
FILES_FOR_GPUS_ALONE = ("strategies/ops/softmax_kernels.py",)
FILES_WITHOUT_A_DEVICE = ("trainer_ext/planner/profile.py",)  # its `is_gpu` is of the machine that is planned for


def value_on_cpu(condition):
    """None where it depends on something else."""
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        value = value_on_cpu(condition.operand)
        return None if value is None else not value
    if isinstance(condition, ast.BoolOp):
        values = {value_on_cpu(each) for each in condition.values}
        decisive = isinstance(condition.op, ast.Or)
        return decisive if decisive in values else None if None in values else not decisive
    text = ast.unparse(condition)
    return False if FALSE_ON_CPU.fullmatch(text) else True if TRUE_ON_CPU.fullmatch(text) else None


def cpu_arm(choice):
    return {True: choice.body, False: choice.orelse}.get(value_on_cpu(choice.test))


def gpu_statements(block):
    """Of a list of statements: those that a CPU cannot reach, and the simple ones that ask for the device."""
    for index, statement in enumerate(block):
        if isinstance(statement, ast.If):
            value = value_on_cpu(statement.test)
            if value is not None:
                yield from statement.orelse if value else statement.body
            if value and isinstance(statement.body[-1], ast.Return | ast.Raise | ast.Continue):
                yield from block[index + 1 :]
        elif not hasattr(statement, "body"):
            choices = [each.test for each in ast.walk(statement) if isinstance(each, ast.IfExp)]
            if NAMES_GPU.search(ast.unparse(statement)) or any(value_on_cpu(each) is not None for each in choices):
                yield statement


def lines_of(statements):
    return {line for each in statements for line in range(each.lineno, each.end_lineno + 1)}


def gpu_lines(file):
    """Each with the name of its function."""
    tree = ast.parse((ROOT / file).read_text())
    functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef)]
    lines = set()
    for node in ast.walk(tree):
        for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            if isinstance(block, list):
                lines |= lines_of(gpu_statements(block))
    for function in functions:
        decorators = map(ast.unparse, function.decorator_list)
        if file in FILES_FOR_GPUS_ALONE or any(map(FOR_GPUS_ALONE.fullmatch, decorators)):
            lines |= lines_of(function.body)

    # A private function counts if only such lines name it. That may make another count.
    names = [each for each in ast.walk(tree) if isinstance(each, ast.Name | ast.Attribute)]
    cpu_arms = {cpu_arm(each) for each in ast.walk(tree) if isinstance(each, ast.IfExp)}
    num_lines = None
    while num_lines != len(lines):
        num_lines = len(lines)
        for function in (each for each in functions if each.name.startswith("_")):
            uses = [each for each in names if function.name == (each.id if isinstance(each, ast.Name) else each.attr)]
            if uses and all(each.lineno in lines and each not in cpu_arms for each in uses):
                lines |= lines_of(function.body)
    return {line: function.name for function in functions for line in lines_of(function.body) & lines}


def measure(tests, folder):
    command = [sys.executable, "-m", "pytest", "--quiet", "--device", "pretend", *tests]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PRETEND_COVERAGE": folder}, check=True)
    measured = coverage.Coverage(data_file=f"{folder}/lines")
    measured.combine([folder])
    return measured


def judge(measured):
    """What is wrong."""
    num_lines = 0
    missed = {}
    for path in sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        file = str(path.relative_to(ROOT))
        if file not in FILES_WITHOUT_A_DEVICE and (functions := gpu_lines(file)):
            _, statements, _, not_run, _ = measured.analysis2(str(path))
            num_lines += len(functions.keys() & statements)
            for line in sorted(functions.keys() & not_run):
                missed.setdefault(f"{file}:{functions[line]}", []).append(line)
    print(f"{num_lines - sum(map(len, missed.values()))} of the {num_lines} lines for a GPU ran on the pretend one.")
    problems = [f"{place} did not run lines {lines}" for place, lines in missed.items() if place not in CANNOT_RUN]
    return problems + [f"{place} ran, so take it out of CANNOT_RUN" for place in CANNOT_RUN.keys() - missed.keys()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit("\n".join(judge(measure(sys.argv[1:] or TESTS, scratch))) or None)
