"""The names that Megatron, vLLM, torchtitan, NeMo, Axolotl and others give to our arguments."""

import inspect
import re
from typing import Any, Self

_SIZE = "(?:_(?:model_)?parallel)?_(?:size|degree)"
_OURS = {
    f"tp|(?:tp|tensor|autotp|model){_SIZE}": "tensor_parallel_degree",
    f"pp|num_stages|(?:pp|pipeline|pipe){_SIZE}": "pipeline_parallel_degree",
    f"cp|(?:cp|context|sp|sequence|ulysses|ulysses_sequence){_SIZE}": "context_parallel_degree",
    f"ep|(?:ep|expert){_SIZE}": "expert_parallel_degree",
    f"vpp|num_model_chunks|(?:vpp|vp|virtual_pipeline){_SIZE}": "virtual_pp_degree",
    f"(?:dp_shard|data_parallel_shard|fsdp|shard|sharding){_SIZE}": "sharding_parallel_degree",
    "zero|zero_stage|sharding_stage|sharding_strategy|use_distributed_optimizer": "sharding",
    "sequence_parallelism|enable_sequence_parallel(?:ism)?": "sequence_parallel",
    "pipeline_(?:parallel_)?schedule|pp_schedule": "pipeline_schedule_mode",
    "cpu_offload|offload_(?:optimizer|params?)|optimizer_cpu_offload": "offload",
    "recompute_(?:granularity|activations)": "recompute",
    "micro_batch_size|train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "num_micro_?batches": "gradient_accumulation_steps",
}
_DATA_DEGREE = f"dp|(?:dp|data|dp_replicate|data_parallel_replicate){_SIZE}"


class AnswersOtherNames:
    """A base of its own, so that `inspect.signature` still shows the dataclass's fields."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if kwargs:
            taken = inspect.signature(cls.__init__).parameters
            takes_all = any(each.kind == each.VAR_KEYWORD for each in taken.values())
            advice = {name: cls.advice_on(name) for name in kwargs if name not in taken and not takes_all}
            if mistakes := [f"There is no argument {name}. {text}" for name, text in advice.items() if text]:
                raise TypeError(" ".join(mistakes))
        return super().__new__(cls)

    @staticmethod
    def advice_on(name: str) -> str | None:
        """What to write in place of another library's name for an argument. None if it is no such name."""
        if re.fullmatch(_DATA_DEGREE, name):
            return "Leave it out: the ranks that the other degrees leave over become replicas."
        return next((f"Use {ours}." for pattern, ours in _OURS.items() if re.fullmatch(pattern, name)), None)
