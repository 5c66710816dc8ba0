"""The error for whatever would change the result."""

from collections.abc import Iterable


class Refusal(ValueError):
    """A layout cannot do this and still give one process's result. The message names a way that works."""


class PipelineRefusal(Refusal):
    """Gives the cause alone. Whoever runs the pipeline adds the layouts that suit the model and the trainer."""


def refuse(problems: Iterable[str]) -> None:
    """Raise once for all of `problems`, if there are any."""
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        raise Refusal(distinct[0])
    if distinct:
        raise Refusal(f"There are {len(distinct)} problems:\n" + "\n".join(f"- {text}" for text in distinct))
