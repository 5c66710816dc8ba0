"""What trials take for granted of a layer: the hidden state is its first argument, and its first result."""

from typing import Any

from torch import Tensor, nn

from strategies.refusal import Refusal


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The hidden state among a module's arguments, if it takes one."""
    given = args[0] if args else kwargs.get("hidden_states")
    return given if isinstance(given, Tensor) else None


def refuse_other_layer_calls(layers: list[nn.Module]) -> None:
    """For a trial's own copy of a model. Our hooks would trip over such a call, and that would count as our bug."""
    for layer in layers:
        layer.register_forward_pre_hook(_check_input, with_kwargs=True, prepend=True)
        layer.register_forward_hook(_check_output, prepend=True)


def _check_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if first_tensor(args, kwargs) is None:
        raise Refusal("its layers don't take the hidden state as their first argument")


def _check_output(_: nn.Module, __: Any, output: Any) -> None:
    if isinstance(output, dict) and hasattr(output, "to_tuple"):
        output = output.to_tuple()
    first = output[0] if isinstance(output, tuple | list) and output else output
    if not isinstance(first, Tensor):
        raise Refusal("its layers don't return the hidden state first")
