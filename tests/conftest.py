import importlib.util
import multiprocessing.forkserver
import os
import re
from pathlib import Path

import pytest

# Set before torch loads; the fork server and every rank inherit them.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
SUPPORT = str(Path(__file__).parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SUPPORT, os.environ.get("PYTHONPATH")]))
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a process may ask whether there is a GPU, and still fork
# `make test-versions` runs these beside the parity tests.
UPSTREAM_FOLDERS = ["upstream", "weights", "checkpoints", "config", "training", "planner", "strategies/expert"]
OPTIONAL_PACKAGES = ["bitsandbytes", "ipykernel", "nbclient", "nbformat", "peft", "tensorboard", "torchao", "trl"]
OPTIONAL_PACKAGES += ["mkdocs", "moto", "s3fs"]


def pytest_addoption(parser):
    devices = ["cpu", "cuda", "pretend"]
    parser.addoption("--device", choices=devices, default="cpu", help="where the ranks of the tests train")


def pytest_configure(config):
    os.environ["TEST_DEVICE"] = device = config.getoption("device")
    if device != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(f"--device cuda needs a GPU, and torch {torch.__version__} finds none. No test ran.")


def pytest_report_header(config):
    return f"device: {config.getoption('device')} (`make test` takes the CPU, `make test-gpu` a GPU)"


def missing_package(config, report):
    """The optional package whose absence made this fail. Only a GPU machine's own Python is excused for that."""
    if report.failed and config.getoption("device") == "cuda":
        for name in OPTIONAL_PACKAGES:
            if re.search(rf"No module named '{name}[.']|(requires|pip install)[ \w-]* {name}\b", str(report.longrepr)):
                return name if importlib.util.find_spec(name) is None else None
    return None


def skip_if_a_package_is_missing(node, report):
    if name := missing_package(node.config, report):
        report.outcome = "skipped"
        report.longrepr = (str(node.path), 0, f"Skipped: needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_a_package_is_missing(collector, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_a_package_is_missing(item, (yield))


@pytest.fixture(autouse=True, scope="session")
def fork_server():
    """It keeps the environment that it starts in, so it starts before any test can change that."""
    import ranks  # noqa: F401  # names what the server imports

    multiprocessing.forkserver.ensure_running()


@pytest.fixture(autouse=True)
def forget_plug_ins(monkeypatch):
    """One test's must not reach the next: the planner tries every schedule, and a launch carries them all."""
    from strategies import registry

    monkeypatch.setattr(registry, "_entries", {kind: dict(registry._entries_of(kind)) for kind in registry._entries})


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / folder) for folder in UPSTREAM_FOLDERS):
        item.add_marker("upstream")


def is_wide(item):
    mark = item.get_closest_marker("wide")
    return mark is not None and not any(case in item.name.partition("[")[2] for case in mark.kwargs.get("but", ()))


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if item.get_closest_marker("cuda") and config.getoption("device") == "cpu"]
    if config.getoption("device") != "cuda":
        left_out += [item for item in items if item.get_closest_marker("real_gpu")]
    for marker in ("trl_matrix", "memory_matrix"):
        if marker not in config.getoption("markexpr"):
            left_out += [item for item in items if item.get_closest_marker(marker)]
    if not config.getoption("markexpr") and config.args_source == pytest.Config.ArgsSource.TESTPATHS:
        left_out += [item for item in items if is_wide(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
