"""Whether a model has dropout, which its modules keep as plain numbers."""

from typing import Any

from torch import nn


class Dropouts:
    def __init__(self, modules: list[nn.Module]) -> None:
        inner = [each for module in modules for each in module.modules()]
        self.rates: list[tuple[Any, str]] = [
            (module, name)
            for module in inner
            for name, value in vars(module).items()
            if isinstance(value, float) and ("drop" in name or (name == "p" and "Dropout" in type(module).__name__))
        ]
        attentions = (module for module in inner if "Attention" in type(module).__name__)
        # Adapters' lie deeper, and don't touch the scores.
        self._in_attention = {each for module in attentions for each in (module, *module.children())}
        self.refresh()

    def refresh(self) -> None:
        """A user may change a rate between steps."""
        self.are_on = any(getattr(module, name) for module, name in self.rates)
        self.are_in_attention = any(getattr(*rate) for rate in self.rates if rate[0] in self._in_attention)
