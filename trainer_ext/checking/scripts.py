"""Checks a recipe by running its own script, with its subclass, plug-ins and data, on a small model.

The script finds stand-ins under the two names that it imports from `trainer_ext`, and ends at `train()`.
Every run gets a process of its own, so nothing else sees those.
"""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tokenizers
import torch.distributed as dist
import transformers

import trainer_ext
from strategies.costs import Device
from strategies.modules.patches import Patches
from trainer_ext.arguments import AutoParallelArguments
from trainer_ext.checking.dry_run import Target, dry_run
from trainer_ext.checking.recording import TrainingTrace, expose_faults, record, trial_settings
from trainer_ext.checking.trial import SMALL_VOCABULARY, compare_runs, layers_needed, small_model
from trainer_ext.checking.verdict import Verdict
from trainer_ext.config.options import ParallelOptions
from trainer_ext.config.translation import translate
from trainer_ext.planner.methods import method_of
from trainer_ext.planner.models import read_config
from trainer_ext.runtime.launcher import launch
from trainer_ext.trainer import AutoParallelTrainer
from trainer_ext.training.overrides import UserOverrides

_MAX_LENGTH = 256

# Starts the recipe, with more flags.
Start = Callable[[list[str]], object]


class _Finished(BaseException):
    """Carries a result out of the script, past its error handling and before it saves anything."""


def check_recipe(start: Start, settings: Mapping[str, Any], nproc: int) -> Verdict:
    with _small_model_flags(settings, layers_needed(settings, nproc)) as flags:
        return compare_runs(functools.partial(_record_script, functools.partial(start, flags), nproc), nproc)


def dry_run_recipe(start: Start, settings: Mapping[str, Any], world_size: int, device: Device) -> str:
    # At full depth, as a script may freeze layers by number, and in the stored dtype, as it may keep that.
    with _small_model_flags(settings, None, keeps_dtype=True) as flags:
        (report,) = launch(_dry_run_script, functools.partial(start, flags), settings, world_size, device, nproc=1)
    return report


def _record_script(
    start: Callable[[], object], nproc: int, folder: str, num_micro_batches: int | None
) -> TrainingTrace:
    class Recorded(AutoParallelTrainer):
        def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
            expose_faults(_required(model))
            super().__init__(model, *args, **kwargs | ({} if num_micro_batches is None else {"tensor_plan": None}))

        def train(self, *args: Any, **kwargs: Any) -> Any:
            raise _Finished(record(self, super().train))

    return _run_script(
        start, Recorded, nproc, lambda args: trial_settings(vars(args), folder, nproc, num_micro_batches)
    )


def _dry_run_script(start: Callable[[], object], settings: Mapping[str, Any], world_size: int, device: Device) -> str:
    given: list[Any] = []

    def in_one_process(args: AutoParallelArguments) -> dict[str, Any]:
        given.append(ParallelOptions.of(args))
        return vars(ParallelOptions()) | {"report_to": "none", "use_cpu": True}

    class Interrupted(AutoParallelTrainer):
        def __init__(self, model: Any = None, args: Any = None, *_: Any, **kwargs: Any) -> None:
            config = read_config(settings["model_name_or_path"])
            self.model = model = _with_adapters(_required(model), kwargs.get("peft_config"))
            self.args = args
            overrides = UserOverrides.of(self, kwargs.get("compute_loss_func"))
            vars(args).update(vars(given[-1]))
            if dist.is_initialized():  # of this one process; the fake group takes its place
                dist.destroy_process_group()
            plan = kwargs.get("tensor_plan")
            length = settings["max_length"]
            target = Target(world_size, device, length, method_of(self, model, kwargs, device))
            raise _Finished(dry_run(model, config, args, target, plan, overrides))

    return _run_script(start, Interrupted, world_size, in_one_process)


def _run_script(
    start: Callable[[], object], trainer_class: type, world_size: int, overrides: Callable[[Any], dict[str, Any]]
) -> Any:
    class Overridden(AutoParallelArguments):
        def __post_init__(self) -> None:
            changes, _ = translate(vars(self), type(self), world_size)
            vars(self).update(changes)
            vars(self).update(overrides(self))
            super().__post_init__()

    try:
        with Patches() as patches, contextlib.redirect_stdout(io.StringIO()):
            patches.set(trainer_ext, "AutoParallelArguments", Overridden, "a check overrides the script's arguments")
            patches.set(trainer_ext, "AutoParallelTrainer", trainer_class, "a check ends the script at `train`")
            start()
    except _Finished as finished:
        return finished.args[0]
    raise SystemExit("error: The script ended without training a trainer_ext.AutoParallelTrainer.")


def _required(model: Any) -> Any:
    if model is None:
        raise ValueError("check needs the script to pass `model` to its trainer, and not model_init.")
    return model


def _with_adapters(model: Any, peft_config: Any) -> Any:
    """As TRL's constructors add them."""
    if peft_config is None:
        return model
    import peft

    return peft.get_peft_model(model, peft_config)


@contextlib.contextmanager
def _small_model_flags(
    settings: Mapping[str, Any], num_layers: int | None, keeps_dtype: bool = False
) -> Iterator[list[str]]:
    source = settings["model_name_or_path"]
    config = read_config(source)
    tokenizer = _own_tokenizer(source)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="trainer-ext-") as folder:
        small: Any = small_model(config, num_layers, None if tokenizer else SMALL_VOCABULARY)
        small.to(config.dtype if keeps_dtype else None).save_pretrained(folder)
        (tokenizer or _byte_tokenizer()).save_pretrained(folder)
        yield ["--model_name_or_path", folder, "--max_length", str(min(settings["max_length"], _MAX_LENGTH))]


def _own_tokenizer(source: str) -> Any:
    """None for a folder that has only a configuration, from which transformers may make an empty tokenizer."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError, TypeError):
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_tokens) else None


def _byte_tokenizer() -> Any:
    tokens = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = (
        "{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
