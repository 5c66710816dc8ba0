"""What a module must be told once it holds some of its heads: counts, widths, and its share of a bias for each head."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from strategies import compat
from strategies.mesh.attention_heads import HeadShare
from strategies.modules.layer_hooks import Party, before_layer
from strategies.modules.overlay import Overlay
from strategies.modules.patches import Patches

_HEAD_COUNT = re.compile(r"(num|n)_(\w+_)?heads?|\w+_heads")
_KEY_VALUE = re.compile(r"kv|key|_k_")


@dataclass(eq=False)
class AttributeSetting:
    """A count or a width that a module, or its config, holds as an int."""

    module: nn.Module
    name: str
    values: tuple[int, ...]  # by rank
    is_in_config: bool = False

    def apply(self, rank: int, patches: Patches) -> None:
        why = "it has this rank's heads"
        value = self.values[rank]
        if self.is_in_config:  # all layers share the config, so this module gets a view of its own
            patches.set(self.module, "config", Overlay(self.module.config, **{self.name: value}), why)
        else:
            patches.set(self.module, self.name, value, why)


@dataclass(eq=False)
class ArgumentSetting:
    """An argument that has a slice of `dim` for each head, and perhaps again for each row, as ALiBi's slopes do."""

    module: nn.Module
    key: int | str
    dim: int
    size: int  # for one row
    runs: tuple[range, ...]  # by rank

    def apply(self, rank: int, patches: Patches) -> None:
        key = self.key
        dim = self.dim
        size = self.size
        run = self.runs[rank]

        def cut(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            whole = argument(args, kwargs, key)
            if not isinstance(whole, Tensor) or whole.shape[dim] == 1:
                return None
            own = whole.unflatten(dim, (-1, size)).narrow(dim + 1, run.start, len(run))
            return with_argument(args, kwargs, key, own.flatten(dim, dim + 1))

        hook = before_layer(self.module, Party.WITHIN_LAYER, cut, with_kwargs=True)  # the module may be a whole layer
        patches.keep(hook, "slices a bias to this rank's heads")


Setting = AttributeSetting | ArgumentSetting


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], key: int | str) -> Any:
    if isinstance(key, str):
        return kwargs.get(key)
    return args[key] if key < len(args) else None


def with_argument(
    args: tuple[Any, ...], kwargs: dict[str, Any], key: int | str, value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (args, kwargs | {key: value}) if isinstance(key, str) else ((*args[:key], value, *args[key + 1 :]), kwargs)


def float_arguments(kwargs: dict[str, Any]) -> set[str]:
    """The names of those that hold features, such as an image's. A scalar, such as a count of labels, is none."""
    leaves = ((name, leaf) for name, value in kwargs.items() for leaf in compat.tree_leaves(value))
    return {name for name, leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim > 1}


def scaled(value: int, fractions: Sequence[Fraction]) -> tuple[int, ...] | None:
    """None where that changes nothing, or isn't whole."""
    values = [value * fraction for fraction in fractions]
    is_new = any(each != value for each in values) and all(each.denominator == 1 for each in values)
    return tuple(map(int, values)) if is_new else None


def head_fractions(heads: Sequence[HeadShare]) -> tuple[list[Fraction], list[Fraction]]:
    """Each rank's part of the query heads, and of the key-value heads."""
    return (
        [Fraction(len(each.query), heads[-1].query.stop) for each in heads],
        [Fraction(len(each.key_value), heads[-1].key_value.stop) for each in heads],
    )


def head_counts(attention: nn.Module, heads: Sequence[HeadShare]) -> Iterator[AttributeSetting]:
    """Found by name and not by trial, since generation and other kernels read some that training doesn't."""
    queries, keys = head_fractions(heads)
    config = vars(attention).get("config")
    for values, is_in_config in ((vars(attention), False), (getattr(config, "__dict__", {}), True)):
        for name, value in values.items():
            if type(value) is not int:
                continue
            is_standard = name in ("num_attention_heads", "num_key_value_heads")
            if name == "num_key_value_groups":
                own = scaled(value, [query / key for query, key in zip(queries, keys, strict=True)])
            elif _HEAD_COUNT.fullmatch(name) and (is_standard or not is_in_config):
                own = scaled(value, keys if _KEY_VALUE.search(name) else queries)
            else:
                own = None
            if own:
                yield AttributeSetting(attention, name, own, is_in_config)
