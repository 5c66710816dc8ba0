"""Whole convolutional networks, split by width, against the upstream Trainer."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_matches_reference,
    assert_refused,
    on_ranks,
)
from ranks import DEVICE, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from strategies.conv.layers import is_convolutional, split_width
from strategies.mesh.layout import Layout
from strategies.mesh.topology import Topology
from strategies.modules.patches import Patches
from strategies.parameters.placements import Placements

pytestmark = pytest.mark.parity

CONVNEXT = {"num_stages": 2, "hidden_sizes": [4, 8], "depths": [1, 1], "initializer_range": 0.2}
CONFIGS = {
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": CONVNEXT | {"layer_scale_init_value": 0.5},
    "convnextv2": CONVNEXT,
    "vit": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 2},
}


def classifier(family, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, num_labels=3, **CONFIGS.get(family, {}) | config)
    model = transformers.AutoModelForImageClassification.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


class UNet(nn.Module):
    """A user's own model, with a dense output and operations outside modules."""

    def __init__(self, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.checkpoints = checkpoints
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 5, padding=2, padding_mode="circular"), nn.GroupNorm(2, 4))
        self.down = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(4, 6, 3, padding="same", dilation=2), nn.SiLU(True))
        self.mix = nn.MultiheadAttention(6, 2, batch_first=True)
        self.up = nn.ConvTranspose2d(6, 4, 2, stride=2)
        self.head = nn.Conv2d(11, 3, 3, padding=1)
        self.unused = nn.Conv2d(1, 1, 1)

    def forward(self, pixel_values, labels=None):
        skip = self.stem(pixel_values)
        low = checkpoint(self.down, skip, use_reentrant=False) if self.checkpoints else self.down(skip)
        tokens = low.flatten(2).transpose(1, 2)
        low = low + self.mix(tokens, tokens, tokens)[0].transpose(1, 2).reshape(low.shape)
        high = F.interpolate(self.up(low), size=skip.shape[-2:])
        logits = self.head(torch.cat([high, skip - skip.mean((2, 3), keepdim=True), pixel_values], 1))
        return {"logits": logits} if labels is None else {"loss": F.cross_entropy(logits, labels), "logits": logits}


class PerPixelLoss:
    """Reads neighbouring pixels, a weight and its gradient, and a map that a hook let out of the model."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        features = []
        with model.stem.register_forward_hook(lambda _, __, output: features.append(output)):
            outputs = model(inputs["pixel_values"])
        logits = outputs["logits"]
        assert type(logits) is torch.Tensor
        loss = F.cross_entropy(logits, inputs["labels"]) + logits.diff().square().mean()
        loss = loss + features[0].abs().mean() + 0.1 * model.head.weight.square().sum()
        if loss.requires_grad:
            loss = loss * torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0].norm()
        return (loss, outputs) if return_outputs else loss


def width_group(trainer):
    return trainer.accelerator.get_parallel().plan.model_parallel[0].ranks


def image_rows(count=16, width=75, is_dense=False):
    generator = torch.Generator().manual_seed(count)
    return [
        {
            "pixel_values": torch.randn(3, 16, width, generator=generator),
            "labels": torch.randint(3, (16, width) if is_dense else (), generator=generator),
        }
        for _ in range(count)
    ]


def collate_to_any_width(rows):
    """From too narrow to split at all, through split at first, to split throughout."""
    batch = transformers.default_data_collator(rows)
    width = (8, 40, 75)[int(batch["pixel_values"][0, 0, 0, 0].abs() * 1000) % 3]
    return batch | {"pixel_values": batch["pixel_values"][..., :width]}


def train_and_predict(trainer, **rows):
    trainer.train()
    return trainer.predict(image_rows(5, **rows)).predictions, trainer.evaluate(image_rows(3, **rows))["eval_loss"]


def script(family, **config):
    extras = {"data_collator": transformers.default_data_collator}
    return Script(functools.partial(classifier, family, **config), image_rows(), extras=extras, run=train_and_predict)


DENSE = script("resnet").but(
    model=UNet,
    rows=image_rows(width=30, is_dense=True),
    run=functools.partial(train_and_predict, width=27, is_dense=True),
)


@pytest.mark.wide
def test_a_hook_on_one_rank_and_a_backward_outside_the_steps():
    def run(trainer):
        model, norms = trainer.model, []
        modules = [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.ReLU)][:3]
        for module in modules if trainer.args.process_index == 0 else ():
            module.register_forward_hook(lambda _, inputs, output: norms.append((inputs[0].std(), output.std())))
        trainer.train()
        assert bool(norms) == (trainer.args.process_index == 0)
        pixels = image_rows(1)[0]["pixel_values"][None].to(trainer.args.device)
        model.eval()(pixels).logits.square().sum().backward()
        return modules[0].weight.grad.tolist()

    assert_matches_reference(script("resnet").but(run=run), TP2)


def test_resnet_with_its_running_statistics():
    layouts = [{"tensor_parallel_degree": 3, "tensor_parallel_overlap": overlaps} for overlaps in (True, False)]
    assert_matches_reference(script("resnet"), *layouts, ranks=3)


def test_a_weight_may_see_split_and_whole_maps_in_one_step():
    assert {collate_to_any_width([row])["pixel_values"].shape[-1] for row in image_rows()} == {8, 40, 75}
    assert_matches_reference(script("resnet").but(extras={"data_collator": collate_to_any_width}), TP2)


@pytest.mark.wide
def test_convnext_beside_data_parallelism_and_every_sharding_stage():
    clipped = script("convnext").but(args=ADAMW | {"max_grad_norm": 0.5})
    assert_matches_reference(clipped, TP2, TP2 | STAGE1, TP2 | STAGE2, TP2 | STAGE3, ranks=4)


def test_all_strips_drop_the_same_paths():
    assert_matches_reference(script("convnextv2", drop_path_rate=0.5), TP2)


def test_a_users_dense_model_with_its_own_loss_and_checkpointing():
    assert_matches_reference(DENSE.but(model=functools.partial(UNet, checkpoints=True)), TP2, TP2 | STAGE3, ranks=4)


def test_a_users_loss_sees_whole_maps_and_weights():
    assert_matches_reference(DENSE.but(mixin=PerPixelLoss), TP2)


@pytest.mark.parametrize("family", ["resnet", "convnext"])
def test_under_bf16_the_split_is_as_close_to_fp32_as_one_process_is(family):
    def gradients(trainer):
        model, found = trainer.model, []

        class Keep(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))

        trainer.add_callback(Keep())
        trainer.train()
        return found[0]

    exact, rounded = (script(family).but(args={"max_steps": 1, "bf16": bf16}) for bf16 in (False, True))
    (want,), (alone,) = on_ranks(exact, None, gradients, 1), on_ranks(rounded, None, gradients, 1)
    first, second = on_ranks(rounded, TP2, gradients)
    assert torch.equal(first, second)
    assert 0.1 < (first - want).norm() / (alone - want).norm() < 2


@pytest.mark.parametrize("family", ["resnet", "convnext", "convnextv2"])
def test_a_rank_saves_half_of_the_activations_and_gathers_nothing(family):
    def saved_bytes(trainer):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            trainer.model(torch.randn(2, 3, 32, 512, device=DEVICE))
        split = hasattr(trainer.accelerator, "get_parallel") and width_group(trainer)
        return sum(storage.nbytes() for storage in storages.values()), split and split.gathered_by

    ((whole, _),) = on_ranks(script(family), None, saved_bytes, 1)
    for part, gathered_by in on_ranks(script(family), TP2, saved_bytes):
        assert gathered_by == set()
        assert 0.5 <= part / whole < 0.57  # the max pool keeps a second copy of its input


OTHER_FAMILIES = {
    "regnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "groups_width": 4},
    "bit": {"embedding_size": 8, "hidden_sizes": [32, 32], "depths": [1, 1], "num_groups": 2, "global_padding": "same"},
    "mobilenet_v1": {"depth_multiplier": 0.05, "classifier_dropout_prob": 0.0},
    "poolformer": {"hidden_sizes": [4] * 4, "depths": [1] * 4},
}


def test_other_families_run_unmodified():
    def errors():
        torch.distributed.init_process_group("gloo")
        topology, found = Topology(Layout(tensor=2), torch.device("cpu")), {}
        for family, config in OTHER_FAMILIES.items():
            reference, model = (classifier(family, **config).double() for _ in range(2))
            placements = Placements(model, topology)
            ranks = split_width(model, placements, Patches())
            batch = {"pixel_values": torch.randn(2, 3, 32, 150).double(), "labels": torch.tensor([0, 2])}
            for each in (model, reference):
                each(**batch).loss.backward()
            got, want = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, reference))
            found[family] = ((got - want).norm() / want.norm()).item(), ranks.gathered_by
        return found

    for found in run_ranks(2, errors):
        assert found == dict.fromkeys(OTHER_FAMILIES, (pytest.approx(0, abs=1e-9), set()))


def test_sharded_layers_gather_no_map():
    def gathered_by(trainer):
        trainer.train()
        return width_group(trainer).gathered_by

    assert on_ranks(script("convnext").but(args={"max_steps": 1}), TP2 | STAGE3, gathered_by, 4) == [set()] * 4


def test_what_a_width_split_cannot_do_is_refused():
    assert_refused(script("convnext"), SP2 | PP2, "by image width", "sequence_parallel", "a pipeline cannot", ranks=4)
    assert_refused(script("resnet").but(args={"torch_compile": True}), TP2, "torch_compile cannot")


def test_a_transformer_with_a_convolution_is_not_split_by_width():
    whisper = transformers.WhisperModel(transformers.WhisperConfig(d_model=24, encoder_layers=1, decoder_layers=1))
    assert [is_convolutional(model) for model in (classifier("vit"), whisper, nn.Linear(1, 1))] == [False] * 3
    assert is_convolutional(UNet())
    assert_refused(script("resnet").but(model=lambda: whisper), TP2, "There is no tensor plan")
