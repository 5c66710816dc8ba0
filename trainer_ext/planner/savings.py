"""When nothing fits: the settings that would make it, in the order of what they cost."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable

from trainer_ext.config.offload import OFFLOADS
from trainer_ext.planner.devices import GIB
from trainer_ext.planner.offload import host_bytes
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.report import duration
from trainer_ext.planner.search import Search

_SMALL_STATE = "adamw_bnb_8bit"
_QUANTIZATIONS = ("int8", "nf4")
_CLASHES = ({"optimizer", _SMALL_STATE}, set(_QUANTIZATIONS))


def offers(search: Search, quantized: Callable[[str], Profile] | None = None) -> list[str]:
    """A line for each set of savings that fits and has none to spare. `quantized` profiles the model as that kind."""
    setting = search.profile.setting
    offloaded = search.given.get("offload", ())
    savings = [kind for kind in OFFLOADS if search.device.is_gpu and kind not in offloaded]
    savings += [_SMALL_STATE] * bool(setting.num_optimizer_states and not setting.has_8bit_state)
    savings += _QUANTIZATIONS if quantized else ()
    profiles = functools.cache(lambda kind: quantized(kind) if quantized and kind else search.profile)
    found: dict[frozenset[str], tuple[bool, float, str]] = {}
    subsets = (itertools.combinations(savings, size + 1) for size in range(len(savings)))
    for chosen in map(frozenset, itertools.chain(*subsets)):
        if any(other <= chosen for other in (*found, *_CLASHES)):
            continue
        quantization = next((kind for kind in _QUANTIZATIONS if kind in chosen), None)
        offload = tuple(kind for kind in OFFLOADS if kind in chosen or kind in offloaded)
        profile = copy.copy(profiles(quantization))
        profile.setting = dataclasses.replace(
            profile.setting, has_8bit_state=setting.has_8bit_state or _SMALL_STATE in chosen
        )
        trial = dataclasses.replace(search, profile=profile, given={**search.given, "offload": offload})
        if not (trial.leanest(below=trial.memory_limit) and (best := trial.best(1))):
            continue
        settings = {"offload": ",".join(offload), "optim": _SMALL_STATE in chosen and _SMALL_STATE}
        words = [f'{name}="{value}"' for name, value in (settings | {"quantization": quantization}).items() if value]
        choice, _, timing = best[0]
        on_host = host_bytes(profile.chunks_of(choice), choice, profile.setting) / GIB
        changes_result = not chosen <= set(OFFLOADS)
        line = f"{', '.join(words)}: {duration(timing.seconds)} a step"
        line += f", with {on_host:.3g} GiB a rank in host memory" * bool(offload)
        found[chosen] = changes_result, timing.seconds, line + ", and another result" * changes_result
    return [line for *_, line in sorted(found.values())]
