"""Counts what costs time on a GPU in one step, on any machine, beside the upstream Trainer."""

import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from benchmarks.layouts import LAYOUTS, UPSTREAM_TRAINER
from benchmarks.meter import Meter
from benchmarks.report import Report, build_parser
from benchmarks.run import Contender, Run
from benchmarks.workload import W, Workload
from strategies import compat

_READS = {"item", "tolist", "numpy", "cpu", "equal", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1}
ROWS = {"upstream": UPSTREAM_TRAINER, "upstream-ddp": LAYOUTS["data"].peers[0]} | {
    row: LAYOUTS[row].ours[0] for row in ("single", "data", "stage3", "tensor", "sequence", "1f1b")
}


class DeviceWaits(TorchFunctionMode):
    """Counts reads of what a GPU would hold: weights, tensors that were given a device, and all made from those."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts, self._on_device = counts, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), compat.called_name(func)
        given = compat.tree_leaves((args, kwargs))
        held = any(isinstance(each, nn.Parameter) or self._is_on_device(each) for each in given)
        goes_to_host = name in _READS or any(isinstance(each, str) and each == "cpu" for each in given)
        self.counts["waits"] += held and goes_to_host and not (kwargs or {}).get("non_blocking")
        if name == "to" and self._is_on_device(args[0]) and not goes_to_host:
            is_same = result.dtype == args[0].dtype and not (kwargs or {}).get("copy")
            result = args[0] if is_same else result  # with several ranks the device is "cpu:0", and torch copies to it
        elif name in ("to", "cpu") and result is args[0] and not isinstance(result, nn.Parameter):
            result = result.view_as(result)  # as the copy would be, it is a tensor of its own
        if not goes_to_host and (held or any(isinstance(each, torch.device) for each in given)):
            self._on_device.update({each: True for each in compat.tree_leaves(result) if isinstance(each, Tensor)})
        return result

    def _is_on_device(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.is_cuda or value in self._on_device)


class Operators(compat.TorchDispatchMode):
    """Counts the calls that aren't views, and the multiply-adds of products and of attention, with no half left out."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = compat.name_of(func)
        self.counts["operators"] += not func.is_view
        if name in _LEFT_FACTOR:
            left, right = args[_LEFT_FACTOR[name] :][:2]
            self.counts["multiply-adds"] += left.numel() * right.shape[-1]
        elif name.startswith("_scaled_dot_product"):
            is_backward = name.endswith("backward")
            query, key = args[is_backward:][:2]
            self.counts["multiply-adds"] += (5 if is_backward else 2) * query.numel() * key.shape[-2]
        return func(*args, **kwargs or {})


class CountingMeter(Meter):
    def begin(self) -> None:
        super().begin()
        self._counts: Counter[str] = Counter()
        DeviceWaits(self._counts).__enter__()
        Operators(self._counts).__enter__()

    def take_counts(self) -> dict[str, int]:
        counts = dict(self._counts)
        self._counts.clear()
        return counts


class CallMeter(Meter):
    """In a run of its own, since the modes above are Python too."""

    def begin(self) -> None:
        super().begin()
        self._num_calls = 0
        sys.setprofile(self._count)

    def take_counts(self) -> dict[str, int]:
        num_calls, self._num_calls = self._num_calls, 0
        return {"calls": num_calls}

    def _count(self, frame: Any, event: str, _: Any) -> None:
        self._num_calls += event == "call"


class CompilerMeter(Meter):
    def take_counts(self) -> dict[str, int]:
        counters = torch._dynamo.utils.counters
        return {"breaks": sum(counters["graph_break"].values()), "graphs": counters["stats"]["unique_graphs"]}


def count(contender: Contender, workload: Workload) -> list[str]:
    with Run(contender, workload, 2, "default", CountingMeter) as run:
        step = run.advance(2)[1]
    with Run(contender, workload, 2, "default", CallMeter) as run:
        num_calls = run.advance(2)[1].counts["calls"]
    compiled = replace(contender, train=partial(contender.train, torch_compile_backend="eager"))
    with Run(compiled, workload.shrunk(), 2, "default", CompilerMeter) as run:
        graphs = run.advance(2)[1].counts
    return [
        *(f"{step.counts[name]:,}" for name in ("waits", "operators")),
        f"{num_calls:,}",
        f"{step.counts['multiply-adds'] / 1e9:,.2f}",
        f"{step.sent_bytes / 2**20:,.1f}",
        *(str(graphs[name]) for name in ("graphs", "breaks")),
    ]


def main() -> None:
    options = build_parser(__doc__, ROWS).parse_args()
    workload, report = replace(W.ragged().shrunk(), sequence_length=W.sequence_length, bf16=True), Report(options)
    report.start_table(
        "The second step of ragged W at an eighth of its width, under bf16, on the fullest rank. "
        "Graphs are of two steps with torch_compile.",
        [
            "layout",
            "device waits",
            "operator calls",
            "Python calls",
            "multiply-adds, G",
            "MiB sent",
            "graphs",
            "graph breaks",
        ],
    )
    for row in options.only:
        with report.surviving_failure(row):
            cells = count(ROWS[row], workload.shrunk() if options.tiny else workload)
            report.add_row([ROWS[row].name, *cells], row=row, counts=cells)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
