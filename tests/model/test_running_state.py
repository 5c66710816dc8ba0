"""What depends on the batches so far is one process's, or is refused."""

import functools
import itertools

import pytest
import torch
import transformers
from parity import STAGE3, Script, assert_matches_reference, assert_refused, text_rows, tiny_model
from ranks import GPU, run_ranks


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=3)
    model = transformers.ResNetForImageClassification(config)
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    norms[1].momentum = None  # a mean over all batches
    norms[2].momentum = 0.4
    return model


class TwoViews:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        flipped = inputs | {"pixel_values": 2 * inputs["pixel_values"].flip(-1)}
        return model(**inputs).loss + model(**flipped).loss


def train_and_read_buffers(trainer):
    trainer.train()
    return {name: buffer.cpu() for name, buffer in trainer.model.named_buffers()}


def images():
    pixels = torch.randn(14, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": each + index / 8, "labels": index % 3} for index, each in enumerate(pixels)]


# Seven batches, so the second step leaves a replica without one.
BATCH_NORM = Script(
    resnet,
    images(),
    mixin=TwoViews,
    extras={"data_collator": transformers.default_data_collator},
    run=train_and_read_buffers,
)


@pytest.mark.parity
def test_batch_norm_statistics():
    assert_matches_reference(BATCH_NORM, {}, STAGE3)


def test_batch_norm_statistics_on_a_gpu(tmp_path):
    def count():
        buffers = train_and_read_buffers(BATCH_NORM.but(args={"use_cpu": False}).trainer({}, tmp_path))
        return {int(each) for name, each in buffers.items() if name.endswith("num_batches_tracked")}

    assert run_ranks(2, count, device=GPU) == [{14}] * 2


ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
DYNAMIC = Script(functools.partial(tiny_model, num_hidden_layers=1, max_position_embeddings=8, rope_parameters=ROPE))


def test_a_dynamic_rotary_table_is_refused_where_the_order_of_rows_counts():
    assert_refused(DYNAMIC.but(rows=text_rows(lengths=(9, 40))), {}, "dynamic rotary table", "one length")


@pytest.mark.wide
@pytest.mark.parametrize("lengths", [(20, 21), (4, 8)], ids=["one length", "short rows"])
def test_a_dynamic_rotary_table_that_every_order_gives(lengths):
    assert_matches_reference(DYNAMIC.but(rows=text_rows(lengths=lengths)), {})


def test_predictions_with_an_entry_for_each_token_stay_whole():
    def train_and_predict(trainer):
        trainer.train()
        return trainer.predict(text_rows(5, lengths=(8, 9))).predictions[-1]

    sizes = {"num_hidden_layers": 1, "intermediate_size": 48}
    model = functools.partial(tiny_model, "mixtral", output_router_logits=True, **sizes)
    assert_matches_reference(Script(model, args={"max_steps": 1}, run=train_and_predict), {}, ranks=1)


def test_a_step_that_is_tried_again_starts_from_no_gradient():
    def fails_in_its_second_backward():
        passes = itertools.count(1)

        def fail(gradient):
            if next(passes) == 2:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        model = tiny_model(num_hidden_layers=2)
        model.model.embed_tokens.register_forward_hook(lambda _, __, output: output.register_hook(fail) and None)
        return model

    args = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
    script = Script(fails_in_its_second_backward, args=args, micro_batches=2)
    assert_matches_reference(script, {"offload": "parameters"}, ranks=1)
