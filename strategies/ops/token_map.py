"""Which of a micro-batch's tokens the layers hold."""

import math


class TokenMap:
    """One for each model."""

    shape: tuple[int, ...] = ()  # (batch, length) of the micro-batch in the layers now

    @property
    def num_tokens(self) -> int:
        return math.prod(self.shape)
