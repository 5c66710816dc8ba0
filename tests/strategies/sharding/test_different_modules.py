"""Replicas that run different modules."""

import functools

import pytest
import torch
import transformers
from parity import ADAMW, PP2, STAGE1, STAGE2, STAGE3, Script, assert_matches_reference, collate, text_rows, tiny_model
from transformers.modeling_layers import GradientCheckpointingLayer

from strategies.modules.stack import ModelStructure
from strategies.sharding.order import LayerCursor

pytestmark = pytest.mark.parity

IMAGE = 2
IN_ORDER = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}


class Block(GradientCheckpointingLayer):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, width), torch.nn.Linear(width, 8)

    def forward(self, hidden):
        return hidden + self.down(self.up(hidden).tanh())


class Choosy(torch.nn.Module):
    """The bits of a batch's first token choose the layers that run, and whether a projector runs before them.

    Two layers have one size, so that a collective which met the other's would go unnoticed by the backend.
    """

    def __init__(self, use_reentrant=None, is_bottom_frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.projector = torch.nn.Embedding(67, 8), torch.nn.Linear(8, 8)
        self.layers, self.head = torch.nn.ModuleList(map(Block, (6, 6, 5, 7))), torch.nn.Linear(8, 1)
        for module in (self.embedding, self.layers[0]) * is_bottom_frozen:
            module.requires_grad_(False)
        for layer in self.layers if use_reentrant is not None else ():
            layer.gradient_checkpointing = True
            layer._gradient_checkpointing_func = functools.partial(
                torch.utils.checkpoint.checkpoint, use_reentrant=use_reentrant
            )

    def forward(self, input_ids, attention_mask, labels):
        bits, hidden = int(input_ids[0, 0]), self.embedding(input_ids)
        hidden = self.projector(hidden) if bits & 16 else hidden
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden) if bits >> index & 1 else hidden
        return {"loss": self.head(hidden).square().mean()}


class CallsTwice:
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"] + model(**inputs | {"input_ids": inputs["input_ids"].flip(0)})["loss"]


def choosing(*choices):
    return [
        row | {"input_ids": [32 + bits, *row["input_ids"][1:]]} for row, bits in zip(text_rows(), choices, strict=False)
    ]


# In each pair of batches, the replicas differ in the first layer, a middle one, the last, or all of them.
CHOICES = choosing(*(bits for bits in (30, 15, 13, 27, 7, 31, 0, 31, 12, 19, 1, 8) for _ in range(2)))


@pytest.mark.parametrize(
    ("settings", "layouts"),
    [
        ({"is_bottom_frozen": True}, ({}, STAGE1, STAGE2, STAGE3)),
        ({"use_reentrant": False}, (STAGE3,)),
        ({"use_reentrant": True}, (STAGE2, STAGE3)),
    ],
)
def test_the_data_chooses_the_layers(settings, layouts):
    script = Script(functools.partial(Choosy, **settings), CHOICES, ADAMW | IN_ORDER | {"max_steps": 3})
    assert_matches_reference(script, *layouts)


def test_the_data_chooses_the_layers_in_each_of_two_calls():
    rows = choosing(31, 22, 27, 29, 23, 30, 21, 31)
    assert_matches_reference(Script(Choosy, rows, IN_ORDER, CallsTwice), STAGE2, STAGE3)


def with_images(model, tokens_per_image, extras):
    """Of each two batches, one has images. That is the first replica's, and then the second's."""
    rows, generator = text_rows(16), torch.Generator().manual_seed(0)
    for row in (rows[index] for index in (0, 1, 6, 7, 10, 11)):
        row["input_ids"] = [IMAGE] * tokens_per_image + row["input_ids"]
        row["labels"] = [-100] * tokens_per_image + row["labels"]
        row["image"] = torch.randn(3, 8, 8, generator=generator)

    def collate_images(batch):
        text = collate(batch)
        return text | extras(torch.stack([row["image"] for row in batch]), text) if "image" in batch[0] else text

    return Script(model, rows, IN_ORDER, extras={"data_collator": collate_images})


def mllama():
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 8, "patch_size": 4, "max_num_tiles": 1, "vision_output_dim": 16}
    vision |= {"supported_aspect_ratios": [[1, 1]], "intermediate_layers_indices": [0]}
    text = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "pad_token_id": 0}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "cross_attention_layers": [1, 3]}
    config = transformers.MllamaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    model = transformers.MllamaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        if name.endswith("_gate"):
            torch.nn.init.ones_(parameter)
    return model


def test_cross_attention_layers_run_for_images_only():
    def extras(images, batch):
        ones = torch.ones(len(images), 1, dtype=torch.long)
        tiles = {"pixel_values": images[:, None, None], "aspect_ratio_ids": ones, "aspect_ratio_mask": ones[..., None]}
        return tiles | {"cross_attention_mask": batch["attention_mask"][..., None, None]}

    assert_matches_reference(with_images(mllama, 1, extras), STAGE3)


def llava():
    """Its tower outweighs its text layers. The projector and the last text layer are trained."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_model().config, image_token_index=IMAGE, image_seq_length=4
    )
    model = transformers.LlavaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("projector" in name or "language_model.layers.3" in name)
    return model


def test_a_gradient_passes_the_frozen_text_layers_for_images_only():
    script = with_images(llava, 4, lambda images, _: {"pixel_values": images})
    assert_matches_reference(script, STAGE3)


def test_a_pipeline_stage_has_gradients_for_some_batches_only():
    def model():
        model = tiny_model().requires_grad_(False)
        model.model.layers[3].requires_grad_()
        model.projector = torch.nn.Linear(32, 32)
        model.model.embed_tokens.register_forward_hook(
            lambda _, ids, hidden: model.projector(hidden) if ids[0][0, 0] % 2 else hidden
        )
        return model

    assert_matches_reference(Script(model, choosing(1, 1, 0, 0, 0, 0, 1, 1), IN_ORDER), STAGE3 | PP2, ranks=4)


def test_the_text_layers_are_the_stack_however_large_the_tower():
    model = llava()
    assert ModelStructure.of(model).stacks == [model.model.language_model.layers]


def test_a_pass_visits_every_layer_once():
    visited = []
    order = LayerCursor("abcd", visited.append)
    for layer in "bdac":
        order.visit(layer)
        visited.append(layer.upper())
    order.finish()
    assert "".join(visited) == "aBcDAbCd"
