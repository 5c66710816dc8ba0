"""What `accelerate launch` puts in the environment, under the names that its YAML file uses."""

import os

from trainer_ext.config.translation import deepspeed, fsdp
from trainer_ext.config.translation.parallelism import read_sizes
from trainer_ext.config.translation.tables import Table, Translation, choose, tuning, use_precision

_SOURCE = "accelerate launch"
_ENGINES = ("DEEPSPEED", "FSDP", "PARALLELISM_CONFIG", "MEGATRON_LM")
_DEEPSPEED: Table = {
    "zero_stage": deepspeed.zero_stage,
    "offload_optimizer_device": deepspeed.offload_device("optimizer"),
    "offload_param_device": deepspeed.offload_device("parameters"),
    "gradient_accumulation_steps": deepspeed.count("gradient_accumulation_steps"),
    "gradient_clipping": "max_grad_norm",
    **tuning(
        "zero3_init zero3_save_16bit_model moe_layer_cls_names offload_optimizer_nvme_path offload_param_nvme_path"
    ),
}
_PRECISION: Table = {
    "mixed_precision": lambda translation, name: use_precision(
        translation, choose(name, {"bf16": "bf16", "fp16": "fp16"})
    )
}
_COMPILING: Table = {"dynamo_backend": "torch_compile_backend", "dynamo_mode": "torch_compile_mode"}
_taken_over: set[str] = set()


def launched_engines() -> list[str]:
    """Those that accelerate would start."""
    return [name for name in _ENGINES if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() in ("true", "1")]


def read_launcher(translation: Translation) -> None:
    engines = _take_over_engines()
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    compiler = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    # Without an engine, transformers reads bf16 and fp16 from there itself.
    if not engines and precision != "fp8" and compiler == "no":
        return
    if "DEEPSPEED" in engines and (file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
        deepspeed.read_deepspeed(translation, file)
    with translation.source(_SOURCE):
        if "MEGATRON_LM" in engines:
            raise ValueError(
                "Megatron-LM has models of its own, and is not supported. Set distributed_type to MULTI_GPU, and pass "
                "tensor_parallel_degree, pipeline_parallel_degree, sequence_parallel and, for its distributed "
                'optimizer, sharding="stage1".'
            )
        if precision != "no":
            translation.read({"mixed_precision": precision}, _PRECISION)
        if compiler != "no":
            mode = os.environ.get("ACCELERATE_DYNAMO_MODE", "default")
            translation.read(
                {"dynamo_backend": compiler, "dynamo_mode": None if mode == "default" else mode}, _COMPILING
            )
        if "DEEPSPEED" in engines:
            _read_deepspeed(translation)
        if "FSDP" in engines:
            _read_fsdp(translation)
        if "PARALLELISM_CONFIG" in engines:
            read_sizes(translation, _variables("PARALLELISM_CONFIG_"))


def _take_over_engines() -> set[str]:
    """Turns them off for accelerate and transformers, and remembers them for arguments that are built later."""
    for name in launched_engines():
        _taken_over.add(name)
        os.environ[f"ACCELERATE_USE_{name}"] = "false"
    return {name for name in _taken_over if f"ACCELERATE_USE_{name}" in os.environ}


def _variables(prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix).lower(): value for name, value in os.environ.items() if name.startswith(prefix)}


def _read_deepspeed(translation: Translation) -> None:
    config = _variables("ACCELERATE_DEEPSPEED_")
    config |= {f"gradient_{key}": value for key, value in _variables("ACCELERATE_GRADIENT_").items()}
    config.pop("config_file", None)
    if "sharding" not in translation.settings:
        config.setdefault("zero_stage", "2")  # accelerate's default
    translation.read(config, _DEEPSPEED)
    translation.set("amp_master_weights", True)


def _read_fsdp(translation: Translation) -> None:
    # Other programs may have variables with this prefix, and the launcher writes only those that we know.
    config = {key: value for key, value in _variables("FSDP_").items() if key in fsdp.TABLE}
    # It always writes both of these, so one that says "shard fully" may be merely its default.
    for key in ("sharding_strategy", "reshard_after_forward"):
        if config.get(key, "").lower() in ("full_shard", "true", "1"):
            del config[key]
    translation.read(config, fsdp.TABLE, "fsdp_")
    fsdp.shard_by_default(translation)
