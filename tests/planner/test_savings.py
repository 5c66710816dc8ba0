"""The prices of offloading, quantization and 8-bit state, and the offers when nothing fits."""

import re

import pytest
import transformers
from parity import tiny_model

from strategies.mesh.layout import Layout
from trainer_ext import plan
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.usage import Setting

SIZES = {"num_key_value_heads": 8, "vocab_size": 128256, "dtype": "bfloat16"}
LLAMA_8B = transformers.LlamaConfig(hidden_size=4096, intermediate_size=14336, **SIZES)
LLAMA_70B = transformers.LlamaConfig(
    hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64, **SIZES
)
RUN = {"seq_len": 2048, "global_batch": 16, "top": 1}


def test_each_saving_takes_its_own_part_off_the_device_and_costs_time():
    def best(**settings):
        kept = {"activation_checkpointing": False, "per_device_train_batch_size": 4}
        return plan(LLAMA_8B, world_size=1, memory_gb=1000, **RUN, **kept, **settings)[0]

    plain = best()
    for kind, part, share in [
        ("optimizer",) * 2 + (0,),
        ("parameters", "weights", 0.35),
        ("activations",) * 2 + (0.15,),
    ]:
        saving = best(offload=kind)
        assert saving.memory_parts_gb[part] <= share * plain.memory_parts_gb[part]
        assert saving.step_seconds > plain.step_seconds and f"--offload {kind}" in saving.flags
    assert 0.25 < best(optim="adamw_bnb_8bit").memory_parts_gb["optimizer"] / plain.memory_parts_gb["optimizer"] < 0.35


def test_when_nothing_fits_the_offers_come_in_order_and_they_fit():
    run = RUN | {"world_size": 1, "memory_gb": 100}
    with pytest.raises(ValueError, match="Each of these fits") as raised:
        plan(LLAMA_8B, **run)
    offers = re.findall(r"^  (.*): ([\d.]+) s a step(.*)", str(raised.value), re.MULTILINE)
    costs = [("another result" in rest, float(seconds)) for _, seconds, rest in offers]
    assert costs == sorted(costs) and {changes for changes, _ in costs} == {False, True}
    for settings, seconds, _ in offers:
        (best,) = plan(LLAMA_8B, **run, **dict(re.findall(r'(\w+)="(.*?)"', settings)))
        assert best.step_seconds == pytest.approx(float(seconds), abs=0.005)


@pytest.mark.wide
def test_qlora_of_70b_fits_two_cards_of_48_gb():
    (best,) = plan(LLAMA_70B, world_size=2, memory_gb=48e9 / 2**30, lora_rank=16, quantization="nf4", **RUN)
    assert best.memory_parts_gb["weights"] > 68.4e9 * (0.5 + 4 / 64) / 2 / 2**30


def test_skipped_padding_saves_time_and_a_described_mask_takes_no_memory():
    def layer(attention, **setting):
        model = tiny_model(num_hidden_layers=1, attn_implementation=attention)
        ((usage, _),) = Profile(model, Setting(64, is_gpu=True, **setting)).uncut(Choice(Layout(), 2, 1)).layers
        return usage.forward.flops, usage.saved

    half_padded = {"has_masks": True, "real_share": 0.5}
    flops, saved = layer("sdpa")
    assert layer("sdpa", **half_padded) == pytest.approx((flops / 2, saved))
    assert layer("eager", **half_padded) == layer("eager", has_masks=True)
    with pytest.raises(ValueError, match="mean_len=4096 is more than seq_len=2048"):
        plan(LLAMA_8B, world_size=1, mean_len=4096, **RUN)
