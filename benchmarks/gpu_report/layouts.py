"""Trains tiny models on every layout over NCCL, and compares logs and updates with the upstream Trainer's.

Ranks share a GPU where there are too few. That tests streams, ordering and deadlock, and says nothing of speed.
"""

import os
import tempfile
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import transformers
from kernel_calls import FAST_KERNELS, counting_kernel_calls
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_alike,
    assert_same_updates,
    collate,
    family,
    packed,
    text_rows,
    tiny_model,
)

from benchmarks.gpu_report.cases import Attempt, Case

EP2 = {"expert_parallel_degree": 2}
ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}
OFFLOAD = {"offload": "optimizer,parameters,activations"}
BF16 = {"bf16": True}
# With a large epsilon, since Adam would blow up the rounding in small gradients.
CLIPPED_ADAMW = ADAMW | {"max_grad_norm": 0.5, "adam_epsilon": 0.1}
BF16_TOLERANCE, FP16_TOLERANCE, FP32_TOLERANCE = 1e-2, 2e-3, 2e-4
ATTENTION = {"attention", "attention backward"}


def _outcome_and_calls(script: Script, layout: dict[str, Any], folder: str) -> tuple[Any, dict[str, int]]:
    calls = {}

    def run(trainer: Any) -> Any:
        with counting_kernel_calls() as counted:
            returned = script.run(trainer) if script.run else trainer.train().training_loss
        calls.update(counted)
        return returned

    return script.but(run=run).outcome(layout, folder), calls


def _compare(
    script: Script, layouts: list[dict], num_ranks: int, kernels: Collection[str], tolerance: float, attempt: Attempt
) -> dict[str, Any]:
    """The ranks stay alive over all layouts. Returns how often rank 0 called each kernel."""
    with tempfile.TemporaryDirectory() as folder:
        (want,) = attempt.on_ranks(1, script.outcome, None, f"{folder}/twin")
        ranks = attempt.on_ranks(
            num_ranks, lambda: [_outcome_and_calls(script, each, f"{folder}/{i}") for i, each in enumerate(layouts)]
        )
        problems = []
        for index, layout in enumerate(layouts):
            outcomes, calls = zip(*(results[index] for results in ranks), strict=True)
            try:
                assert_alike(outcomes, [want] * num_ranks, tolerance)
                assert_same_updates(f"{folder}/{index}", f"{folder}/twin", 5 * tolerance)
                assert not (missing := set(kernels).difference(*calls)), f"no rank called {missing}"
            except AssertionError as error:
                problems.append(f"{layout}: {' '.join(str(error).split())}")
        assert not problems, "; ".join(problems)
    return {str(layout): calls for layout, (_, calls) in zip(layouts, ranks[0], strict=True)}


def _case(
    name: str,
    script: Script,
    *layouts: dict[str, Any],
    ranks: int = 2,
    kernels: Collection[str] = FAST_KERNELS,
    needs: Collection[str] = (),
) -> Case:
    tolerance = BF16_TOLERANCE if "bf16" in script.args else FP16_TOLERANCE if "fp16" in script.args else FP32_TOLERANCE
    return Case(f"layouts/{name}", partial(_compare, script, list(layouts), ranks, kernels, tolerance), list(needs))


def _quantized(**settings: Any) -> Any:
    import peft

    with tempfile.TemporaryDirectory() as folder:
        tiny_model(hidden_size=64, intermediate_size=192).save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(**settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules="all-linear"))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return model


def _mixture(dtype: torch.dtype = torch.float32) -> Any:
    """Every token takes the same two of five experts, so routes are as uneven as can be, and rounding moves none."""
    model = tiny_model("mixtral", num_local_experts=5, num_hidden_layers=2, intermediate_size=48)
    for layer in model.model.layers:
        layer.mlp.gate.weight.requires_grad_(False).zero_()
    return model.to(dtype)


def _resnet() -> Any:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def _images() -> list[dict[str, Any]]:
    pixels = torch.randn(16, 3, 16, 75, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": each, "labels": index % 3} for index, each in enumerate(pixels)]


def _resume_evaluate_and_generate(trainer: Any) -> Any:
    trainer.train()
    trainer.train(resume_from_checkpoint=os.path.join(trainer.args.output_dir, "checkpoint-1"))
    prompt = torch.tensor([[5, 6]], device=trainer.args.device)
    text = trainer.model.generate(prompt, max_new_tokens=3).tolist()
    return trainer.evaluate(text_rows(4))["eval_loss"], text


def cases(is_tiny: bool) -> list[Case]:
    """The slowest come first, so that the jobs end together."""
    plain = Script(args=BF16)
    adamw = Script(args=BF16 | CLIPPED_ADAMW)
    windowed = family("mistral", sliding_window=5).but(args=BF16)
    # Its gradient is twenty times as long, and so its steps are shorter.
    classifier = family("mistral", task="SequenceClassification", sliding_window=5)
    classifier = classifier.but(args=BF16 | {"learning_rate": 0.005})
    # One long step, since weights in bf16 would round a short one away.
    bf16_mixture = Script(partial(_mixture, torch.bfloat16), args=BF16 | {"learning_rate": 10.0, "max_steps": 1})
    latent_sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
    latent = family("deepseek_v3", num_key_value_heads=4, first_k_dense_replace=4, **latent_sizes).but(args=BF16)
    lora = family("llama", lora={"target_modules": "all-linear"}).but(args=BF16)
    nf4 = Script(partial(_quantized, load_in_4bit=True, bnb_4bit_quant_type="nf4"), args=BF16)
    int8 = Script(partial(_quantized, load_in_8bit=True, llm_int8_threshold=0.0), args=BF16)
    compiled = family("llama", num_hidden_layers=2).but(args=BF16 | {"torch_compile": True})
    saving = Script(args=ADAMW | {"save_strategy": "steps", "save_steps": 1}, run=_resume_evaluate_and_generate)
    images = Script(_resnet, _images(), extras={"data_collator": transformers.default_data_collator})
    # Activations of 32 MiB. NCCL buffers a small send, which would hide a deadlock.
    large = family("llama", hidden_size=64 if is_tiny else 4096, initializer_range=0.01).but(
        rows=text_rows(512, lengths=(60, 65)),
        args=BF16 | {"per_device_train_batch_size": 2 if is_tiny else 32, "learning_rate": 0.005},
        micro_batches=8,
    )
    quantization = {"kernels": ATTENTION, "needs": ["peft", "bitsandbytes"]}
    grouped = {"kernels": ["grouped product"]}
    # The pretend GPU runs neither Inductor, nor bitsandbytes' kernels, nor convolution strips.
    on_real_gpus = [
        _case("compiled", compiled, STAGE3, SP2, kernels=["fused loss", "wide product"]),
        _case("4 bits", nf4, STAGE3, TP2, **quantization),
        _case("8 bits", int8, STAGE3, TP2, **quantization),
        _case("convolutions", images, TP2, kernels=()),
    ]
    return on_real_gpus * (not is_tiny) + [
        _case("three axes", plain, STAGE3 | PP2, STAGE1 | SP2, CP2 | TP2, ranks=4),
        _case("data and sharding", adamw, {}, STAGE1, STAGE2, STAGE3, STAGE3 | OFFLOAD),
        _case("tensor and context", plain, TP2, SP2, CP2, SP2 | {"recompute": "selective"}),
        _case("pipelines", large, PP2, ZBV),
        _case("save, resume, evaluate, generate", saving, STAGE3, SP2, PP2, kernels=()),
        _case("experts", Script(_mixture), EP2, EP2 | STAGE3, TP2, **grouped),
        _case("experts in bf16", bf16_mixture, EP2, **grouped),
        _case("one process", adamw, {}, OFFLOAD, ranks=1),
        _case("left padding", windowed.but(extras={"data_collator": partial(collate, side="left")}), {}, ranks=1),
        _case("packed", windowed.but(extras={"data_collator": packed}), {}, ranks=1),
        _case("kept padding", classifier, {}, ranks=1, kernels=ATTENTION),
        _case("latent attention", latent, {}, ranks=1),
        _case("fp16", Script(args=CLIPPED_ADAMW | {"fp16": True}), {}, STAGE3),
        _case("LoRA", lora, STAGE3, SP2, needs=["peft"]),
    ]
