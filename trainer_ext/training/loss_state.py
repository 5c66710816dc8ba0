"""What a user's loss remembers, such as a count of its calls or a running mean. It can be set back, and sent.

A pipeline runs the loss once for each chunk, and sometimes runs a step twice. So each chunk of a rank continues from
its own values, and a run that is dropped leaves none. Only the last chunk reaches the end of the loss, so after a step
all stages take its values.
"""

import ast
import contextlib
import io
import itertools
import math
import operator
import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from strategies import compat
from strategies.modules.known_code import is_known_function
from strategies.pipeline.user_state import MISSING, assign, entries_of, may_hold, package_of
from trainer_ext.upstream.trl_rules import TrlRules

_MAX_DEPTH = 7
_MAX_ELEMENTS = 2**20  # anything larger is data, and no state
_MAX_ELEMENTS_IN_ALL = 2**24
_SEQUENCES = (list, deque, set)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_WHOLE = "(its content)"  # the key of a holder that is read and written in one piece
_PLAIN = (bool, int, float, str, bytes, type(None), np.ndarray, np.generic)

Path = tuple[Any, ...]
Values = dict[tuple[Path, Any], Any]  # by a holder's path, and a key in it


class _Count(NamedTuple):
    """Stands for an `itertools.count`, which cannot be set back."""

    arguments: str


class LossState:
    """All that the trainer's own code and `others` can reach, from now on, but for `skipped` and the datasets."""

    def __init__(
        self,
        trainer: Any,
        skipped: Iterable[object],
        main_chunk: int = 0,
        others: Mapping[str, Any] | None = None,
    ) -> None:
        self._main_chunk = main_chunk  # this rank's last, whose values stay in place between the runs
        self._holders = dict(_search(trainer, others or {}, [*skipped, trainer.train_dataset, trainer.eval_dataset]))
        self._trls_own = TrlRules(trainer).own_attributes
        self._at_start = self._at_mark = self._read()
        self._versions = {path: compat.version_of(each) for path, each in self._tensors()}
        self._of_chunks: dict[int, Values] = {}  # what each of the others has changed

    @contextlib.contextmanager
    def of_chunk(self, chunk: int) -> Iterator[None]:
        if chunk == self._main_chunk:
            yield
            return
        main = self._read()
        self._write(self._of_chunks.get(chunk, {}))
        try:
            yield
        finally:
            now = self._read()
            changed = {*self._of_chunks.get(chunk, ()), *_differences(main, now)}
            self._of_chunks[chunk] = {place: now.get(place, MISSING) for place in changed}
            self._write({place: main.get(place, MISSING) for place in changed})

    @property
    def has_iterator(self) -> bool:
        """At the start, as over a second dataset. It cannot be set back, and another run would move it on."""
        return any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in self._at_start.values())

    def mark(self) -> None:
        """`roll_back` returns to this moment."""
        self._at_mark = self._read()

    def roll_back(self, keeps_memory: bool = False) -> None:
        """`keeps_memory` sets back only the generators, and what is TRL's own."""
        places = _differences(self._at_mark, self._read())
        if keeps_memory:
            places = [place for place in places if self._is_generator(place) or self._is_trls(place)]
        self._write({place: self._at_mark.get(place, MISSING) for place in places})
        self._of_chunks = {}

    def changes(self, with_generators: bool = True) -> Values:
        """Since the start, as far as they can be sent. Of a list that has only grown, they hold the new entries.

        TRL's own records are left to its rules.
        """
        now = self._read()
        on_device = [(path, each) for path, each in self._tensors() if not each.is_cpu]
        unchanged = {path for path, each in on_device if compat.version_of(each) == self._versions[path]}
        found = {}
        for place in _differences(self._at_start, now):
            if self._is_trls(place) or (self._is_generator(place) and not with_generators):
                continue
            value, before = now.get(place, MISSING), self._at_start.get(place, MISSING)
            if place[1] == _WHOLE and isinstance(value, list):
                has_grown = _is_same(before, value[: len(before)])
                value = (has_grown, value[len(before) :] if has_grown else value)
            if place[0] not in unchanged and _is_sendable((place, value)):
                found[place] = value
        return compat.tree_map_only(Tensor, lambda each: each.cpu() if each.is_cpu else _OnDevice(each.cpu()), found)

    def adopt(self, changes: Values, device: torch.device) -> None:
        """In place of this rank's own changes to those places."""
        changes = compat.tree_map_only(_OnDevice, lambda each: each.on_host.to(device), changes)
        for place, value in changes.items():
            if (holder := self._holders.get(place[0])) is None:
                continue
            if isinstance(holder, _SEQUENCES):
                has_grown, entries = value
                value = self._at_start[place] + entries if has_grown else entries
            self._write({place: value})

    def _is_generator(self, place: tuple[Path, Any]) -> bool:
        return isinstance(self._holders[place[0]], _GENERATORS)

    def _is_trls(self, place: tuple[Path, Any]) -> bool:
        root, attribute, *_ = (*place[0], place[1])
        return root == 0 and attribute in self._trls_own

    def _tensors(self) -> list[tuple[Path, Tensor]]:
        return [(path, each) for path, each in self._holders.items() if isinstance(each, Tensor)]

    def _read(self) -> Values:
        values: Values = {}
        for path, holder in self._holders.items():
            if _is_read_whole(holder):
                values[path, _WHOLE] = _content_of(holder)
                continue
            for key, each in entries_of(holder).items():
                values[path, key] = _Count(repr(each)[len("count") :]) if isinstance(each, itertools.count) else each
        return values

    def _write(self, values: Values) -> None:
        for (path, key), value in values.items():
            holder = self._holders[path]
            if key == _WHOLE:
                _set_content(holder, value)
            elif isinstance(value, _Count):
                assign(holder, key, itertools.count(*ast.literal_eval(value.arguments.replace(")", ",)"))))
            elif value is not MISSING or key in entries_of(holder):
                assign(holder, key, value)


class _OnDevice:
    def __init__(self, on_host: Tensor) -> None:
        self.on_host = on_host


def _search(trainer: Any, others: Mapping[str, Any], skipped: Iterable[object]) -> Iterator[tuple[Path, Any]]:
    """Every rank runs the same script, so a path leads to the same holder on all."""
    classes = [each for each in type(trainer).__mro__ if not is_known_function(each)]
    packages = set(map(package_of, [*classes, *others.values()]))
    queue: list[tuple[Path, Any]] = [((key,), root) for key, root in (*enumerate([trainer, *classes]), *others.items())]
    seen = set(map(id, skipped))
    num_elements = 0
    for path, holder in queue:  # it grows on the way
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        if isinstance(holder, Tensor | np.ndarray):
            num_elements += math.prod(holder.shape)
            if num_elements > _MAX_ELEMENTS_IN_ALL:
                continue
        if not isinstance(holder, tuple):
            yield path, holder
        if len(path) < _MAX_DEPTH:
            inside = _inside(holder)
            queue += [((*path, key), each) for key, each in inside if _is_read_whole(each) or _may_hold(each, packages)]


def _inside(holder: Any) -> Iterable[tuple[Any, Any]]:
    if _is_read_whole(holder) and not isinstance(holder, list | deque):
        return ()
    is_users_module = isinstance(holder, nn.Module) and not is_known_function(type(holder))
    return [*entries_of(holder).items(), *(holder.named_children() if is_users_module else ())]


def _may_hold(value: Any, packages: set[str]) -> bool:
    return not isinstance(value, _SEQUENCES) and may_hold(value, packages)


def _is_read_whole(value: Any) -> bool:
    if type(value) is Tensor:
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
        return is_dense and value.numel() <= _MAX_ELEMENTS and not (value.requires_grad or value.is_inference())
    if isinstance(value, np.ndarray):
        return value.size <= _MAX_ELEMENTS and value.flags.writeable
    if isinstance(value, _SEQUENCES):
        return len(value) <= _MAX_ELEMENTS
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def _content_of(holder: Any) -> Any:
    match holder:
        case Tensor():
            return holder.clone()
        case np.ndarray():
            return holder.copy()
        case random.Random():
            return holder.getstate()
        case np.random.Generator():
            return holder.bit_generator.state
        case np.random.RandomState() | torch.Generator():
            return holder.get_state()
    return list(holder)


def _set_content(holder: Any, content: Any) -> None:
    match holder:
        case Tensor() if any(holder.stride()) or holder.numel() == 1:
            holder.data.copy_(content)  # which a graph that has saved it doesn't notice
        case np.ndarray():
            holder[...] = content
        case random.Random():
            holder.setstate(content)
        case np.random.Generator():
            holder.bit_generator.state = content
        case np.random.RandomState() | torch.Generator():
            holder.set_state(content)
        case list() | deque() | set():
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(content)


def _differences(before: Values, now: Values) -> list[tuple[Path, Any]]:
    places = dict.fromkeys([*before, *now])
    return [each for each in places if not _is_same(before.get(each, MISSING), now.get(each, MISSING), each[1])]


def _is_same(before: Any, now: Any, key: Any = _WHOLE) -> bool:
    """A tensor's content on a device counts as changed, since to compare it would wait for the device."""
    if key != _WHOLE:
        return before is now or (isinstance(before, _Count) and before == now) or callable(now)
    if isinstance(before, list):
        return len(before) == len(now) and all(map(operator.is_, before, now))
    if isinstance(before, Tensor):
        return before.is_cpu and torch.equal(before, now)
    pairs = zip(compat.tree_leaves(before), compat.tree_leaves(now), strict=True)
    return all(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b for a, b in pairs)


def _is_sendable(value: Any) -> bool:
    leaves = compat.tree_leaves(value)
    if not all(isinstance(each, _PLAIN) or (isinstance(each, Tensor) and _is_read_whole(each)) for each in leaves):
        return False
    try:
        pickle.dumps(compat.tree_map_only(Tensor, lambda _: None, value))
    except (pickle.PicklingError, AttributeError, TypeError):  # such as a defaultdict with a lambda
        return False
    return True
