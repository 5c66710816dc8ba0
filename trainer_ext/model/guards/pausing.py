"""A `TorchFunctionMode` that can step aside while the model runs."""

from typing import Any

from torch.overrides import TorchFunctionMode

from strategies import compat


class PausableMode(TorchFunctionMode):
    is_paused = False
    _is_popped = False

    def pause(self) -> None:
        # Off the stack where possible: there it would slow every call of the model down.
        self.is_paused = True
        self._is_popped = compat.current_function_mode() is self
        if self._is_popped:
            super().__exit__(None, None, None)

    def resume(self) -> None:
        if self._is_popped:
            super().__enter__()
        self.is_paused = self._is_popped = False

    def __exit__(self, *error: Any) -> None:
        if not self._is_popped:
            super().__exit__(*error)
        self.is_paused = self._is_popped = False
