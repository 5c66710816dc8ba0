"""QLoRA and DoRA give the upstream Trainer's result on split models, and a rank holds its share of the bytes."""

import functools
import itertools
import random

import bitsandbytes
import peft
import pytest
import torch
import transformers
from parity import (
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    Script,
    assert_alike,
    assert_matches_reference,
    assert_refused,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)
from ranks import DEVICE, run_ranks

from strategies.ops.quantized import Packing, packing_of
from strategies.parameters.placements import Span, local_part
from trainer_ext import Refusal, load_lazily, plan
from trainer_ext.weights.lazy import LazyParameter

matrix = pytest.mark.memory_matrix
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True, "llm_int8_threshold": 2.0}  # so that there are outliers
ZBV = PP2 | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}
# Two tensor ranks cut the MLP inside a block, and the attention's output has rows of half a block.
SIZES = {"hidden_size": 64, "intermediate_size": 192, "attention_bias": True}


def save(folder, name="llama", **settings):
    tiny_model(name, **settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), **SIZES)


def quantized(folder, settings, is_lazy=False, dtype=torch.float32):
    load = load_lazily if is_lazy else transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder, quantization_config=transformers.BitsAndBytesConfig(**settings), dtype=dtype)
    return with_repacking(model, False)


def with_repacking(model, is_on):
    """As on a CPU with or without AVX512-BF16. With it, bitsandbytes evaluates in bf16, and has no backward after."""
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            assert hasattr(module, "support_avx512bf16_for_cpu")
            module.support_avx512bf16_for_cpu = is_on
    return model


def adapted(folder, settings, is_lazy=False, dtype=torch.float32, **lora):
    model = quantized(folder, settings, is_lazy, dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules="all-linear", **lora))
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for name, weight in model.named_parameters() if "lora_A" in name or "lora_B" in name):
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=generator))
    return model


class LazyWhereSplit(Script):
    """The reference run loads with from_pretrained."""

    def trainer(self, layout, folder):
        return Script.trainer(self.but(model=functools.partial(self.model, is_lazy=layout is not None)), layout, folder)


class RepackingButForReference(Script):
    def trainer(self, layout, folder):
        return Script.trainer(self.but(model=lambda: with_repacking(self.model(), layout is not None)), layout, folder)


def evaluated(trainer):
    trainer.train()
    return trainer.evaluate(text_rows(4))["eval_loss"]


@pytest.mark.parametrize("seed", range(12))
def test_any_part_of_a_packed_matrix_has_the_whole_ones_numbers(seed):
    generator = random.Random(seed)
    shape, kind = (generator.randint(3, 40), generator.choice([24, 128, 320])), ("nf4", "fp4", "int8")[seed % 3]
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    if kind == "int8":
        codes, state, _ = bitsandbytes.functional.int8_vectorwise_quant(matrix.half())
        want = bitsandbytes.functional.int8_vectorwise_dequant(codes, state)
    else:
        codes, state = bitsandbytes.functional.quantize_4bit(matrix, quant_type=kind, compress_statistics=seed % 2)
        want = bitsandbytes.functional.dequantize_4bit(codes, state)
    packing = Packing(kind, shape)
    packed = packing.pack(codes, state)
    for dim in (0, 1):
        start, stop = sorted(generator.sample(range(shape[dim] + 1), 2))
        own, held = packing.cut(dim, (Span(start, stop - start),))
        part = packed if held is None else torch.cat([packed.narrow(dim, *span[:2]) for span in held], dim)
        got = own.unpack(part, torch.float32)
        torch.testing.assert_close(got, want.narrow(dim, start, stop - start), atol=0, rtol=1e-6 * (kind == "int8"))


@pytest.mark.parity
def test_qlora_in_4_bits(folder):
    assert_matches_reference(LazyWhereSplit(functools.partial(adapted, folder, NF4)), STAGE3, SP2, PP2)


@pytest.mark.parity
def test_training_goes_on_after_an_evaluation_on_a_cpu_that_repacks(tmp_path):
    def run(trainer):
        trainer.evaluate(text_rows(4))
        return evaluated(trainer)

    folder = save(tmp_path, hidden_size=64, intermediate_size=192, head_dim=32)  # sizes that it can repack
    assert_matches_reference(RepackingButForReference(functools.partial(adapted, folder, NF4), run=run), {}, STAGE3)


@pytest.mark.parity
@pytest.mark.wide
def test_qlora_in_8_bits(folder):
    script = Script(functools.partial(adapted, folder, INT8), micro_batches=2)
    assert_matches_reference(script, STAGE3, TP2, PP2, tolerance=2e-4 if DEVICE == "cpu" else 1e-2)


@pytest.mark.parity
def test_dora_under_tensor_parallelism():
    script = family(
        "qwen2", num_hidden_layers=2, num_key_value_heads=1, lora={"target_modules": "all-linear", "use_dora": True}
    )
    assert_matches_reference(script, TP2, SP2)


def test_int8_quantizes_a_split_token_as_a_whole_one():
    """A CPU trains without quantizing tokens, so this takes the path that a GPU does."""

    def difference():
        from strategies.mesh.collectives import Group

        torch.distributed.init_process_group("gloo")
        group, generator = Group(torch.distributed.group.WORLD), torch.Generator().manual_seed(0)
        matrix, inputs = torch.randn(8, 40, generator=generator), torch.randn(6, 40, generator=generator)
        codes, scales, _ = bitsandbytes.functional.int8_vectorwise_quant(matrix.half())
        packing = Packing("int8", (8, 40), threshold=2.0)
        packed = packing.pack(codes, scales)
        own, held = packing.cut(1, (Span(20 * group.rank, 20),))
        part = torch.cat([packed.narrow(1, *span[:2]) for span in held], 1)
        term = own.multiply_int8(inputs.narrow(1, 20 * group.rank, 20), part, None, False, group)
        whole = packing.multiply_int8(inputs, packed, None, False, Group())
        exact = inputs @ packing.unpack(packed, torch.float32).T
        return (group.all_reduce(term).wait() - whole).abs().max(), (exact - whole).abs().max()

    for error, rounding_of_tokens in run_ranks(2, difference):
        assert error < 1e-5 and rounding_of_tokens > 1e-2


@pytest.mark.parametrize("settings", [NF4, INT8], ids=["4 bits", "8 bits"])
def test_a_lazy_model_reads_nothing_until_it_runs(folder, settings):
    lazy, eager, ids = adapted(folder, settings, is_lazy=True), adapted(folder, settings), torch.arange(3, 9)[None]
    peft.prepare_model_for_kbit_training(lazy, use_gradient_checkpointing=False)
    plan(lazy, world_size=2, seq_len=16, global_batch=2, top=1)
    weights = [module.base_layer.weight for module in lazy.modules() if hasattr(module, "base_layer")]
    assert len(weights) == 28 and all(isinstance(weight, LazyParameter) for weight in weights)
    assert lazy.get_nb_trainable_parameters()[1] == eager.get_nb_trainable_parameters()[1]
    assert torch.equal(lazy(ids).logits, eager(ids).logits)


def test_what_cannot_be_split_is_refused(folder):
    def with_ia3():
        config = peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"])
        return peft.get_peft_model(quantized(folder, NF4), config)

    assert_refused(Script(with_ia3), {"offload": "parameters"}, "with LoRA or DoRA, not with peft.tuners.ia3", ranks=1)
    script = Script(functools.partial(adapted, folder, INT8))
    assert_refused(script, {"skip_padding": True}, "look for outliers among all tokens", ranks=1)
    whole = script.but(run=lambda trainer: trainer.accelerator.get_state_dict(trainer.model))
    assert_refused(whole, {"offload": "parameters"}, "has no state dict", ranks=1)
    with pytest.raises(Refusal, match="with a BitsAndBytesConfig alone"):
        load_lazily(folder, quantization_config={"quant_method": "gptq"})


@matrix
@pytest.mark.parity
@pytest.mark.parametrize(
    ("name", "settings", "lora"),
    [
        ("llama", NF4, {}),
        ("llama", NF4, {"use_dora": True}),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_quant_storage": "float32"}, {}),
        ("phi3", NF4, {}),
        ("qwen3", INT8, {}),
    ],
    ids=str,
)
def test_every_layout(name, settings, lora, tmp_path):
    model = functools.partial(adapted, save(tmp_path, name, **SIZES), settings, **lora)
    offloaded = {"offload": "optimizer,parameters,activations"}
    for script in (Script(model), LazyWhereSplit(model, args={"activation_checkpointing": True})):
        script = script.but(run=None if settings is INT8 else evaluated)
        assert_matches_reference(script, {}, offloaded, ranks=1)
        assert_matches_reference(script, {}, STAGE1, STAGE3, TP2, SP2, PP2, ZBV, SP2 | offloaded)
        if settings is INT8:
            assert_refused(script, CP2, "a context rank sees some")
        else:
            assert_matches_reference(script, CP2, CP2 | STAGE3 | offloaded)
    assert_matches_reference(script, STAGE3 | SP2, STAGE1 | PP2, TP2 | PP2, {"tensor_parallel_degree": 4}, ranks=4)


@matrix
@pytest.mark.parity
def test_in_bf16_compiled_recomputed_and_resumed(folder, tmp_path):
    script = LazyWhereSplit(functools.partial(adapted, folder, NF4), rows=text_rows(lengths=(8, 9)))
    half = functools.partial(adapted, folder, NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}, dtype=torch.bfloat16)
    # The unsplit model keeps bitsandbytes' layers, and is otherwise rounded as the packed one is.
    half = script.but(model=half, args={"bf16": True})
    ((own, packed),) = run_ranks(
        1, lambda: [half.outcome(each, tmp_path / "half") for each in ({}, {"offload": "parameters"})]
    )
    assert_alike(packed, own, 2e-4 if DEVICE == "cpu" else 1e-2)
    assert_matches_reference(script, *(each | {"recompute": "selective"} for each in (STAGE3, SP2)))

    class Compiled(LazyWhereSplit):
        def trainer(self, layout, folder):
            return super().trainer(layout and layout | {"torch_compile_backend": "aot_eager"}, folder)

    assert_matches_reference(Compiled(script.model, script.rows), STAGE3, SP2)

    saving = script.but(args={"save_strategy": "steps", "save_steps": 1})
    run_ranks(2, saving.outcome, TP2, tmp_path)

    def resume(trainer):
        trainer.train(str(tmp_path / "checkpoint-1") if hasattr(trainer.args, "sharding") else None)
        trainer.state.log_history.pop()

    assert_matches_reference(script.but(run=resume), STAGE3, PP2)


@matrix
@pytest.mark.parametrize(("settings", "layout"), [*itertools.product([NF4, INT8], [STAGE3, TP2, PP2])], ids=str)
def test_a_rank_holds_its_share_of_the_bytes(settings, layout, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 2}
    model = functools.partial(adapted, save(tmp_path, **sizes), settings)
    layers = [module for module in model().modules() if type(module).__module__.startswith("bitsandbytes")]
    stored = [item for layer in layers for item in layer.state_dict().items()]
    whole = sum(tensor.nbytes for key, tensor in stored if "quant_" not in key and key != "weight_format")  # no tags

    def held(trainer):
        weights = [module.weight for module in trainer.model.modules() if packing_of(module)]
        return sum(local_part(weight).nbytes for weight in weights if not weight.is_meta)

    assert all(0.5 <= each / whole <= 1.1 / 2 for each in on_ranks(LazyWhereSplit(model), layout, held))
