"""Finds attentions and MLPs in a recording: which linear layers feed a row-parallel one, and where its heads are.

It all comes from gradients. The features that a slice of the row layer's input depends on are that slice's *support*.
A head ends where the slices on either side have the least support in common, and a rank keeps the support of its
heads. So fused projections, grouped or latent keys, convolutions, sinks and relative biases need no rule of their own.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from strategies.mesh.attention_heads import HeadShare, split_heads
from strategies.parameters.placements import Span
from strategies.tensor.plan import SpansByRank
from strategies.tensor.search.recording import Mismatch, Recording, leaves_behind

_LARGEST_WEIGHT = 2**22  # between products. One that is larger is a matrix, and its gradient would take long.


@dataclass(eq=False)
class Region:
    """All that a row's input is made from, back to the products that read the hidden state."""

    recording: Recording
    row: nn.Module
    columns: list[nn.Module]
    inner: list[nn.Module]
    weights: list[Tensor]
    heads: list[HeadShare] = field(default_factory=list)
    head_size: int = 1
    shares: dict[Tensor, tuple[int, SpansByRank | None]] = field(default_factory=dict)  # of each leaf, with their dim

    def __post_init__(self) -> None:
        self.roots = [self.recording.calls[module].given for module in (self.row, *self.inner)]
        self.probes = [self.recording.noise_like(root) for root in self.roots]  # gradients to start a backward with
        self.outputs = [self.recording.products[module] for module in (*self.columns, *self.inner)]
        self.leaves = [*self.outputs, *self.weights]
        self.width = self.roots[0].shape[-1]

    @property
    def runs(self) -> list[range]:
        """Of the row's inputs, by rank."""
        return [range(each.query.start * self.head_size, each.query.stop * self.head_size) for each in self.heads]

    def divide(self, degree: int) -> None:
        """Finds the heads, and what each rank keeps of each leaf. Raises `Mismatch` if there are too few."""
        group_size, num_shared = self._finest_cut(self.width)
        num_groups = self.width // group_size
        self.head_size = group_size
        if num_shared:  # as all heads share one key
            num_groups = 1
        elif num_groups < degree:
            self.head_size = self._finest_cut(group_size)[0]
        if self.width // self.head_size < degree:
            raise Mismatch
        self.heads = split_heads(self.width // self.head_size, num_groups, degree)
        supports = [self._support(run, self.leaves) for run in self.runs]
        for index, leaf in enumerate(self.leaves):
            self.shares[leaf] = _find_cut(torch.stack([each[index] for each in supports]), index < len(self.outputs))

    def _finest_cut(self, span: int) -> tuple[int, int]:
        """The first of the places in `span` where the two sides share the fewest features, and how many that is."""
        found = []
        is_optional = ~torch.cat(self._support(range(0), self.outputs)) if self.inner else True
        for place in (place for place in range(1, span // 2 + 1) if span % place == 0):
            before, after = (
                torch.cat(self._support(run, self.outputs)) for run in (range(place), range(place, self.width))
            )
            if (before & ~after).any():
                found.append((int((before & after & is_optional).sum()), place))
                if not found[-1][0]:
                    break
        if not found:
            raise Mismatch
        num_shared, place = min(found)
        return place, num_shared

    def _support(self, run: range, leaves: list[Tensor]) -> list[Tensor]:
        """Flags of what `run` depends on, for each leaf. An inner layer needs all its input on every rank."""
        probe = torch.zeros_like(self.probes[0])
        probe[..., run.start : run.stop] = self.probes[0][..., run.start : run.stop]
        gradients = torch.autograd.grad(self.roots, leaves, [probe, *self.probes[1:]], retain_graph=True)
        count = len(self.outputs)
        of_outputs = [(each != 0).reshape(-1, each.shape[-1]).any(0) for each in gradients[:count]]  # by feature
        of_weights = [each != 0 for each in gradients[count:]]
        return of_outputs + of_weights


def find_regions(recording: Recording, degree: int) -> Iterator[Region]:
    """Those that `degree` ranks could share, the last first."""
    product_of = {output: module for module, output in recording.products.items()}
    sources = {module: leaves_behind([recording.calls[module].given]) for module in recording.products}
    # Products that read only other products. The rest read the hidden state, which is whole on every rank.
    followers = {
        each for each, leaves in sources.items() if leaves & product_of.keys() and not leaves & recording.stream
    }
    for row in reversed(recording.products):
        if row not in followers:
            continue
        leaves = set[Tensor]()
        waiting = [row]
        while waiting:
            new = sources[waiting.pop()] - leaves
            leaves |= new
            waiting += [product_of[leaf] for leaf in new if product_of.get(leaf) in followers]
        feeding = [module for module, output in recording.products.items() if output in leaves]
        weights = [weight for weight in recording.slots if weight in leaves]
        if any(weight.numel() > _LARGEST_WEIGHT for weight in weights):
            continue
        inner = [module for module in feeding if module in followers]
        region = Region(recording, row, [module for module in feeding if module not in inner], inner, weights)
        try:
            region.divide(degree)
        except Mismatch:
            continue
        followers -= set(inner)
        yield region


def _find_cut(support: Tensor, is_output: bool) -> tuple[int, SpansByRank | None]:
    """From (ranks, *shape) flags: the dim in which the ranks differ, and what each keeps of it."""
    if (support == support[0]).all() and (support.all() or not is_output):
        return 0, None
    for dim in range(support.ndim - 1):
        held = support.movedim(dim + 1, 1).reshape(len(support), support.shape[dim + 1], -1).any(2)
        if held.any(0).all() and held.any(1).all() and not held.all():
            is_first = held & (held.cumsum(0) == 1)
            return dim, tuple(map(_spans, (held.int() + is_first).tolist()))
    if is_output:  # some features are of no use in this trial
        raise Mismatch
    return 0, None


def _spans(marks: list[int]) -> tuple[Span, ...]:
    """A mark is 0 for a feature that the rank lacks, 1 for a copy, and 2 where it is the first to hold it."""
    spans = []
    start = 0
    for mark, run in itertools.groupby(marks):
        length = len(list(run))
        if mark:
            spans.append(Span(start, length, mark == 2))
        start += length
    return tuple(spans)
