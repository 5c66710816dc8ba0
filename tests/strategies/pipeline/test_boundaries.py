"""Whatever crosses a boundary is carried: between layers, between stacks, to the loss, and for several calls."""

import contextlib
import functools

import pytest
import torch
import transformers
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    VOCABULARY,
    Script,
    WithNativeCollectives,
    assert_matches_reference,
    assert_refused,
    collate,
    compare_all,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)
from test_pipeline import record_transfers, replay, schedule

from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model

pytestmark = pytest.mark.parity

ZBV, VPP = schedule("ZBV", 2), schedule("VPP", 2)
IMAGE = VOCABULARY - 1
MIXTURE = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
SHARED_KEYS = {
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 4,
    "initializer_range": 0.03,
}
T5 = {"d_kv": 8, "d_ff": 40, "num_hidden_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
BART = {
    "num_hidden_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_start_token_id": 1,
    "init_std": 0.1,
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 40),
}
WHISPER = BART | {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
VIT = TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8}
VISION_LANGUAGE = {
    "llava": {"text_config": TEXT, "vision_config": VIT, "image_token_index": IMAGE},
    "gemma3": {"text_config": TEXT, "vision_config": VIT, "image_token_index": IMAGE, "mm_tokens_per_image": 4},
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        "vision_config": TOWER
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
        | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1, 2]},
        "image_token_id": IMAGE,
    },
}


def vision_language(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **VISION_LANGUAGE[name])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def with_images(name, rows):
    """A row that opens with a multiple of 3 gets an image in place of its first four tokens."""
    batch = collate(rows)
    ids, labels = batch["input_ids"].clamp_(max=IMAGE - 1), batch["labels"]
    has_image = ids[:, 0] % 3 == 0
    ids[has_image, :4], labels[has_image, :4] = IMAGE, -100
    if count := int(has_image.sum()):
        pixels = torch.arange(count * 768.0).mul(float(ids.sum())).sin()
        batch["pixel_values"] = pixels.view(-1, 48) if name == "qwen3_vl" else pixels[: count * 192].view(-1, 3, 8, 8)
        batch |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * count)} if name == "qwen3_vl" else {}
    types = {"gemma3": "token_type_ids", "qwen3_vl": "mm_token_type_ids"}
    return batch | ({types[name]: (ids == IMAGE).long()} if name in types else {})


def seeing(name):
    rows = text_rows(lengths=(6, 14))
    for row in rows[:8]:  # the first step has no image
        row["input_ids"][0] = 4
    return Script(
        functools.partial(vision_language, name),
        rows,
        {"max_steps": 3, "train_sampling_strategy": "sequential"},
        extras={"data_collator": functools.partial(with_images, name)},
    )


def as_sound(rows):
    batch = collate(rows)
    features = torch.arange(48.0).view(4, 12) * batch["input_ids"].sum(1)[:, None, None]
    return {"input_features": features.sin(), "labels": batch["labels"]}


def translating(name, **config):
    return family(name, task="Seq2SeqLM", **config)


SCRIPTS = {
    "mixture": family("mixtral", **MIXTURE),
    "t5": translating("t5", **T5).but(args={"learning_rate": 0.02}),
    "qwen3_vl": seeing("qwen3_vl"),
    "gemma4": family("gemma4_text", global_head_dim=8, **SHARED_KEYS).but(args={"learning_rate": 0.005}),
    "gemma3n": family("gemma3n_text", activation_sparsity_pattern=[0.0] * 4, laurel_rank=2, **SHARED_KEYS),
    "bart": translating("bart", **BART),
    "whisper": family("whisper", task="SpeechSeq2Seq", **WHISPER).but(
        args={"remove_unused_columns": False}, extras={"data_collator": as_sound}
    ),
    "llava": seeing("llava"),
    "gemma3": seeing("gemma3"),
}
RECOMPUTED = {"activation_checkpointing": True}


def test_router_logits_an_encoders_output_and_image_features_cross(tmp_path):
    compare_all({name: SCRIPTS[name] for name in ("mixture", "t5", "qwen3_vl")}, [VPP], tmp_path, ranks=2)


@pytest.mark.wide
@pytest.mark.parametrize("name", SCRIPTS)
def test_each_kind_of_model_on_four_ranks(name):
    script = SCRIPTS[name]
    assert_matches_reference(script, schedule("ZBH1", stages=4), ZBV | STAGE3, PP2 | STAGE1, ranks=4)


@pytest.mark.wide
@pytest.mark.parametrize("name", ["mixture", "t5", "qwen3_vl"])
def test_with_recomputation_and_weight_decay(name):
    script = SCRIPTS[name]
    assert_matches_reference(script.but(args=script.args | RECOMPUTED | ADAMW), PP2, schedule("DualPipeV", 2))


@pytest.mark.wide
def test_a_tower_lives_and_runs_on_the_first_stage_alone():
    def watch(trainer):
        tower, calls = trainer.model.model.vision_tower, []
        tower.register_forward_pre_hook(lambda *_: calls.append(None))
        trainer.train()
        return {parameter.is_meta for parameter in tower.parameters()}, bool(calls)

    assert on_ranks(SCRIPTS["llava"], PP2, watch) == [({False}, True), ({True}, False)]


@pytest.mark.wide
@pytest.mark.parametrize("name", ["mixture", "t5", "llava", "gemma4"])
def test_with_split_layers(name):
    halves = PP2 | {"pipeline_layers": [2, 2]}
    assert_matches_reference(SCRIPTS[name], halves | TP2, halves | SP2, ZBV | SP2, ranks=4)


@pytest.mark.wide
def test_images_in_evaluation():
    assert_matches_reference(
        SCRIPTS["qwen3_vl"].but(
            run=lambda each: (each.train(), each.evaluate(text_rows(9, lengths=(6, 9))))[1]["eval_loss"]
        ),
        PP2,
        ZBV,
    )


def loss_of(function):
    class Loss:
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = function(model, inputs)
            self.log({"value": loss.item()})
            return (loss, outputs) if return_outputs else loss

    return Loss


def reads_layers(model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + sum(state.square().mean() for state in outputs.hidden_states), outputs


def reads_attention(model, inputs):
    model.set_attn_implementation("eager")
    outputs = model(**inputs, output_attentions=True)
    return outputs.loss + sum(weights.square().mean() for weights in outputs.attentions), outputs


def compares_three(model, inputs):
    """Each call has its own random input, and the loss reads a result between them."""
    first = model(**inputs, output_hidden_states=True)
    weight = min(first.loss.item(), 2.0) + first.hidden_states[3].square().mean()
    with torch.no_grad():
        other = model(input_ids=inputs["input_ids"].roll(int(torch.randint(1, 4, ())), 1)).logits
    last = model(input_ids=torch.randint(3, VOCABULARY, other.shape[:2]).to(other.device))
    return first.loss * weight + (last.logits - other).square().mean(), first


def learns_from_itself(model, inputs):
    first = model(**inputs)
    return first.loss + model(input_ids=first.logits.argmax(-1), labels=inputs["labels"]).loss, first


def learns_from_its_texts(model, inputs):
    texts = model.generate(inputs["input_ids"][:, :3], max_new_tokens=4, do_sample=False, pad_token_id=0)
    outputs = model(input_ids=texts, labels=texts)
    return outputs.loss, outputs


def sometimes_twice(model, inputs):
    outputs = model(**inputs)
    again = inputs["input_ids"][0, 0] % 4 == 0
    return outputs.loss + (model(inputs["input_ids"].flip(1)).logits.square().mean() if again else 0), outputs


def train_and_evaluate(trainer):
    return trainer.train().training_loss, trainer.evaluate(text_rows(5))["eval_loss"]


def with_loss(function, name="llama"):
    return family(name).but(mixin=loss_of(function), run=train_and_evaluate)


def test_a_loss_calls_the_model_several_times(tmp_path):
    losses = (compares_three, learns_from_itself, learns_from_its_texts)
    compare_all({loss.__name__: with_loss(loss) for loss in losses}, [ZBV], tmp_path, ranks=2)


@pytest.mark.wide
def test_other_losses_and_models_that_collect_their_own_outputs(tmp_path):
    scripts = {
        "layers": with_loss(reads_layers, "gpt2"),
        "own collection": with_loss(reads_layers, "bloom"),
        "attention": with_loss(reads_attention),
        "sometimes": with_loss(sometimes_twice),
        "tied": with_loss(compares_three, "gpt2"),
    }
    compare_all(scripts, [PP2, VPP], tmp_path, ranks=2)


class Quiet(Script):
    """Only the first replica's own logs are kept."""

    def outcome(self, layout, folder):
        return super().outcome(layout, folder)["returned"]


def two_views(model, inputs):
    first, second = model(**inputs), model(**{name: value[:1] for name, value in inputs.items()})
    return first.loss + second.loss + first.logits.square().mean(), first


@pytest.mark.wide
@pytest.mark.parametrize("loss", [two_views, learns_from_itself])
def test_several_calls_beside_the_other_axes(loss):
    script = Quiet(mixin=loss_of(loss), run=train_and_evaluate)
    assert_matches_reference(
        script, PP2 | TP2, VPP | SP2, PP2 | CP2, ZBV | STAGE3, PP2 | {"skip_padding": False}, ranks=4
    )


def feeds_itself(model, inputs):
    states = model.base_model(inputs["input_ids"]).last_hidden_state
    return model(inputs_embeds=states, labels=inputs["labels"]).loss, None


@pytest.mark.wide
def test_a_gradient_from_one_call_into_an_earlier_one_is_refused():
    assert_refused(with_loss(feeds_itself), PP2, "depends on an earlier one", "stage3")


def picks_an_adapter(model, inputs):
    first = model(**inputs)
    with torch.no_grad(), model.disable_adapter() if first.logits.abs().sum() > 0 else contextlib.nullcontext():
        other = model(**inputs).logits
    return first.loss + (first.logits - other).square().mean(), first


def test_an_adapter_that_is_chosen_by_an_earlier_result_is_refused():
    script = family("llama", lora={"target_modules": ["q_proj"]}).but(mixin=loss_of(picks_an_adapter))
    assert_refused(script, PP2, "depends on an earlier one")


@pytest.mark.wide
def test_router_logits_go_straight_to_the_loss_under_nccls_rules():
    script = WithNativeCollectives(functools.partial(tiny_model, "mixtral", num_hidden_layers=3, **MIXTURE))
    layout = schedule("1F1B", stages=3) | {"pipeline_layers": [1, 1, 1]}
    ranks = on_ranks(script, layout, record_transfers, ranks=3)
    sent = [[peer for name, peer, _, shape, _ in calls if name == "isend" and shape[1:] == (3,)] for calls in ranks]
    assert sent[0] == sent[1] == [2] * 8 and sorted(sent[2]) == [0] * 8 + [1] * 8
    assert replay(ranks) == [[], [], []]


GENERATING = {
    "window": family("gemma2", sliding_window=4),
    "linear": family(
        "qwen3_5_text",
        layer_types=["linear_attention", "full_attention"] * 2,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    ),
    **{name: SCRIPTS[name] for name in ("t5", "whisper", "gemma4", "qwen3_vl", "llava")},
}


def generate(trainer):
    """Also how many tokens the model is given in each forward, which shows that it caches."""
    batch = trainer.data_collator([row for row in trainer.train_dataset if row["input_ids"][0] % 3 == 0][:1])
    batch = {name: value.to(trainer.args.device) for name, value in batch.items() if name != "labels"}
    model, lengths = trainer.model.eval(), set()

    def note(_, args, kwargs):
        lengths.add(kwargs.get("decoder_input_ids", kwargs.get("input_ids")).shape[1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        settings = {"max_new_tokens": 6, "min_new_tokens": 6, "output_scores": True, "return_dict_in_generate": True}
        outputs = [model.generate(**batch, **settings, num_beams=beams) for beams in (1, 2)]
    scores = [(each["sequences"], torch.stack(each["scores"]).clamp(min=-99)) for each in outputs]
    trainer.train()
    return scores, sorted(lengths)


@pytest.mark.wide(but=["window"])
@pytest.mark.parametrize("name", GENERATING)
def test_generation_caches_on_every_stage(name):
    assert_matches_reference(GENERATING[name].but(run=generate), PP2, ZBV)


def test_a_cut_within_a_layer_evens_the_stages_out():
    script = family("llama", vocab_size=330, num_hidden_layers=6, intermediate_size=88, use_cache=True)
    options = ParallelOptions(**VPP)
    assert any(edge % 1 for edge in plan_model(script.model(), options, options.resolve(2)).pipeline.edges)
    script = script.but(
        mixin=loss_of(compares_three), run=lambda each: (generate(each), each.evaluate(text_rows(5))["eval_loss"])
    )
    assert_matches_reference(script, VPP, ZBV)
