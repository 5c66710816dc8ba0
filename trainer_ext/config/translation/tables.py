"""Reads another engine's configuration by a table that has the configuration's shape.

A table gives each key a meaning: the name of our argument, a function that takes the value, or a table of its own.
"""

import contextlib
import dataclasses
import difflib
import json
import math
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from strategies.mesh.layout import Layout
from trainer_ext.config.offload import words_of
from trainer_ext.config.options import ParallelOptions, sharding_stage

Meaning = Callable[["Translation", Any], None]
Table = Mapping[str, "str | Meaning | Table"]


class Translation:
    def __init__(self, given: Mapping[str, Any], arguments_class: Any, world_size: int) -> None:
        self._defaults = {field.name: field.default for field in dataclasses.fields(arguments_class)}
        self._given = self._defaults | dict(given)
        self.world_size = world_size
        self.settings: dict[str, Any] = {}
        self.problems: list[str] = []
        self._sources: dict[str, None] = {}
        self._unneeded_keys: dict[str, None] = {}
        self._origins: dict[str, str] = {}  # the place that gave each setting
        self._place = ""  # the key that is being read, with its file and its value
        self._key = ""
        self._deferred: list[tuple[str, Callable[[], None]]] = []

    def __getitem__(self, name: str) -> Any:
        """The argument's value so far."""
        return self.settings.get(name, self._given.get(name))

    @contextlib.contextmanager
    def source(self, name: str) -> Iterator[None]:
        self._sources[name] = None
        with self._at(name):
            yield

    def read(self, config: Any, table: Table, prefix: str = "") -> None:
        if not isinstance(config, Mapping):
            raise ValueError("it must be an object with keys.")
        source = next(reversed(self._sources))
        for key, raw in config.items():
            value = parsed(raw)
            self._key = f"{prefix}{key}"
            with self._at(f"{source}: {self._key}" + ("" if isinstance(value, Mapping) else f"={value!r:.60}")):
                if str(key).startswith("_"):  # JSON has no comments, so people write `_comment`
                    continue
                if key not in table:
                    raise ValueError(f"we don't know this key, and it may change the result. {_hint(key, table)}")
                meaning = table[key]
                if value is None or (value == "auto" and meaning is not not_needed):  # our arguments decide
                    continue
                if isinstance(meaning, str):
                    self.set(meaning, value)
                elif isinstance(meaning, Mapping):
                    self.read(value, meaning, f"{self._key}.")
                else:
                    meaning(self, value)

    def later(self, step: Callable[[], None]) -> None:
        """For a meaning that depends on other keys. It runs once all sources are read."""
        self._deferred.append((self._place, step))

    def finish(self) -> None:
        for place, step in self._deferred:
            with self._at(place):
                step()

    def is_open(self, name: str) -> bool:
        """An argument at its default counts as not given, since a parser of flags passes every one."""
        return name not in self.settings and self._given[name] == self._defaults[name]

    def set(self, name: str, value: Any) -> None:
        current = self[name]
        if name == "sharding" and not self.is_open(name):
            current = sharding_stage(current)
            self.offload()  # keeps the second word of "stage3 offload"
        if not self.is_open(name) and current != value:
            other = self._origins.get(name) or "the argument " + _as_argument(name, self[name])
            raise ValueError(
                f"it means {_as_argument(name, value)}, and conflicts with {other}. Keep one of them. In DeepSpeed's "
                'configuration, "auto" follows the arguments.'
            )
        self.settings[name] = value
        self._origins.setdefault(name, self._place)

    def offload(self, *kinds: str) -> None:
        """Adds to what is offloaded already. A word that means nothing stays, to be reported with the layout."""
        words = [*words_of(self["offload"]), *self.options.offloaded, *kinds]
        if offloaded := ",".join(word for word in dict.fromkeys(words) if word != "none"):
            self.settings["offload"] = offloaded

    def note_unneeded(self) -> None:
        self._unneeded_keys[self._key] = None

    @property
    def options(self) -> ParallelOptions:
        return ParallelOptions(**{field.name: self[field.name] for field in dataclasses.fields(ParallelOptions)})

    @property
    def ranks_per_replica(self) -> int:
        return math.prod(self.options.degrees(Layout().model_axes).values())

    def lines(self) -> list[str]:
        """For the start-up table."""
        if not self._sources:
            return []
        shown = {name: value for name, value in self.settings.items() if value or value != self._defaults[name]}
        arguments = [_as_argument(name, value) for name, value in shown.items()]
        lines = [f"translated    {', '.join(self._sources)}", *_wrapped("  same as", arguments or ["no arguments"])]
        return lines + _wrapped("  not needed", list(self._unneeded_keys))

    @contextlib.contextmanager
    def _at(self, place: str) -> Iterator[None]:
        """A meaning raises `ValueError` for what it cannot take, and reading goes on with the next key."""
        outer = self._place
        self._place = place
        try:
            yield
        except ValueError as error:
            self.problems.append(f"{place}: {error}")
        self._place = outer


def read_elsewhere(translation: Translation, value: Any) -> None:
    """The meaning of a key that is read together with its neighbours."""


def not_needed(translation: Translation, value: Any) -> None:
    """The meaning of a key that only tunes the other engine."""
    translation.note_unneeded()


def tuning(keys: str) -> dict[str, Meaning]:
    return dict.fromkeys(keys.split(), not_needed)


def unsupported(advice: str) -> Meaning:
    """For a feature that would change the result. It may be there as long as it is turned off."""

    def refuse_if_on(translation: Translation, value: Any) -> None:
        if value.get("enabled", bool(value)) if isinstance(value, Mapping) else value:
            raise ValueError(f"this is not supported. {advice}")
        translation.note_unneeded()

    return refuse_if_on


def if_true(meaning: Callable[[Translation], None]) -> Meaning:
    """False says nothing, since launchers and templates write it for whatever the user left alone."""
    return lambda translation, value: meaning(translation) if as_flag(value) else None


def degree(name: str) -> Meaning:
    """Likewise, a size of 1 says nothing."""
    return lambda translation, size: translation.set(name, size) if as_count(size, least=-1) > 1 else None


def use_precision(translation: Translation, name: str) -> None:
    translation.set(name, True)
    translation.set("fp16" if name == "bf16" else "bf16", False)


def use_checkpointing(translation: Translation) -> None:
    """False is no conflict: FSDP's own checkpointing makes its users turn `Trainer`'s off."""
    translation.settings["activation_checkpointing"] = True


def as_flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("it must be true or false.")
    return bool(value)


def as_count(value: Any, least: int = 1) -> int:
    """These files often write a whole number as 1e3."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not (value >= least and value % 1 == 0):
        raise ValueError(f"it must be a whole number from {least} up.")
    return int(value)


def choose(value: Any, choices: Mapping[Any, Any]) -> Any:
    for choice, meaning in choices.items():
        if str(choice).lower() == str(value).lower():
            return meaning
    raise ValueError(f"{value!r:.60} is not supported. It can be {', '.join(map(str, choices))}.")


def parsed(value: Any) -> Any:
    """The environment and the command line spell numbers and flags as text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return json.loads(value.lower().replace("none", "null") if value.isalpha() else value)
    return value


def source_name(field: str, config: Any) -> str:
    return str(config) if _is_path(config) else field


def load(config: Any) -> Any:
    """From a JSON file or JSON text. Anything else is the configuration itself."""
    try:
        if _is_path(config):
            return json.loads(Path(config).expanduser().read_bytes())
        return json.loads(config) if isinstance(config, str) else config
    except OSError as error:
        raise ValueError(f"this file cannot be read from {Path.cwd()}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"this is not valid JSON: {error}.") from None


def _is_path(config: Any) -> bool:
    return isinstance(config, os.PathLike) or (isinstance(config, str) and not config.lstrip().startswith("{"))


def _hint(key: Any, table: Table) -> str:
    nearest = difflib.get_close_matches(str(key), table, n=1, cutoff=0.75)
    return f"Did you mean {nearest[0]}?" if nearest else "Remove it."


def _as_argument(name: str, value: Any) -> str:
    return f"{name}={json.dumps(value) if isinstance(value, str | dict) else value}"


def _wrapped(title: str, items: list[str]) -> list[str]:
    return textwrap.wrap(", ".join(items), 120, initial_indent=title.ljust(14), subsequent_indent=" " * 14)
