"""`named_weights` and `gather_model` give what one process would save or hold, from any layout."""

import copy
import functools
import tempfile

import pytest
import torch
import transformers
from parity import PP2, STAGE1, STAGE3, TP2, Script, assert_matches_reference, on_ranks, saved_weights, tiny_model
from ranks import GPU, run_ranks

from trainer_ext import Refusal, load_lazily
from trainer_ext.model import whole_weights

pytestmark = pytest.mark.parity
EP2 = {"expert_parallel_degree": 2}
OFFLOADED = STAGE3 | {"offload": "parameters"}
ON_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
DORA = {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["lm_head"]}
small = functools.partial(tiny_model, num_hidden_layers=2)
mixture = functools.partial(small, "mixtral", num_local_experts=3)


def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return saved_weights(folder)


def in_one_piece(trainer):
    """The upstream Trainer's side saves and copies its model. Training goes on afterwards, as if nothing was read."""
    trainer.train()
    has_adapters = hasattr(trainer.model, "peft_config")
    if hasattr(trainer, "gather_model"):
        whole_weights.BUCKET_BYTES = 5000  # several buckets, and tensors that exceed one
        streams = [{k: v.cpu().clone() for k, v in trainer.named_weights(merges)} for merges in (False, True)]
        model = copy.deepcopy(trainer.gather_model())
    else:
        model = copy.deepcopy(trainer.model).cpu()
        streams = [saved(model), saved(copy.deepcopy(model).merge_and_unload() if has_adapters else model)]
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    model = model.merge_and_unload() if has_adapters else model
    logits = model(torch.tensor([[5, 6, 7]])).logits.detach()
    trainer.train()
    return streams, trained, logits


@pytest.mark.wide(but=["tied"])
@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (functools.partial(small, tie_word_embeddings=True, num_key_value_heads=1), [TP2, PP2, STAGE3]),
        (functools.partial(small, "gpt2"), [{}, TP2, STAGE1, OFFLOADED]),
        (mixture, [EP2, TP2]),
        (functools.partial(mixture, lora=ON_EXPERTS), [EP2, STAGE3]),
        (functools.partial(small, lora=DORA), [{}, TP2, PP2]),
    ],
    ids=["tied", "fused", "experts", "adapters on experts", "dora"],
)
def test_they_are_what_one_process_saves_and_holds(model, layouts):
    assert_matches_reference(Script(model, args={"max_steps": 1}, run=in_one_piece, micro_batches=2), *layouts)


@pytest.mark.wide
@pytest.mark.parametrize("bits", [{"load_in_4bit": True}, {"load_in_8bit": True}], ids=["4", "8"])
def test_a_quantized_base_is_unpacked_and_merged(bits, tmp_path):
    def merged():
        import peft

        def build(load):
            base = load(tmp_path, quantization_config=transformers.BitsAndBytesConfig(**bits), dtype=torch.float32)
            torch.manual_seed(0)
            return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

        name = "model.layers.1.mlp.down_proj"
        layer = build(transformers.AutoModelForCausalLM.from_pretrained).base_model.model.get_submodule(name)
        want = peft.utils.integrations.dequantize_module_weight(layer.base_layer) + layer.get_delta_weight("default")
        for layout in ({}, TP2, STAGE3):
            trainer = Script(lambda: build(load_lazily)).trainer(layout, tmp_path / "out")
            streamed = dict(trainer.named_weights(merge_adapters=True, dtype=torch.float64))
            copied = trainer.gather_model().merge_and_unload().double()
            for got in (streamed, copied.state_dict()):
                torch.testing.assert_close(got[f"{name}.weight"].cpu(), want.double().cpu(), atol=1e-6, rtol=0)

    small(hidden_size=64, intermediate_size=192).save_pretrained(tmp_path)
    run_ranks(2, merged)


@pytest.mark.wide
def test_a_forward_that_holds_its_module_runs_the_copy():
    def patched():
        model = small()
        own = model.lm_head.forward
        model.lm_head.forward = lambda hidden: own(hidden) + 1
        return model

    def logits(trainer):
        model = trainer.gather_model()
        model.lm_head.weight.data.zero_()
        return model(torch.tensor([[5]])).logits.unique().tolist()

    assert on_ranks(Script(patched), STAGE3, logits) == [[1.0]] * 2


@pytest.mark.wide
def test_buckets_stay_on_the_gpu(tmp_path):
    def devices():
        trainers = (Script(small, args={"use_cpu": False}).trainer(layout, tmp_path) for layout in (OFFLOADED, PP2))
        return {tensor.device.type for trainer in trainers for _, tensor in trainer.named_weights()}

    assert run_ranks(2, devices, device=GPU) == [{"cuda"}] * 2


@pytest.mark.wide
def test_a_rank_that_reads_alone_gets_an_error():
    def read(trainer):
        if trainer.is_world_process_zero():
            with pytest.raises(Refusal, match="All ranks must call named_weights"):
                next(trainer.named_weights())

    on_ranks(Script(small), TP2 | {"absent_rank_timeout": 2}, read)
