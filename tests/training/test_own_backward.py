"""Losses that run backward passes of their own, or reach a layer by another way than its output."""

import functools

import pytest
import torch
import torch.nn.functional as F
from parity import (
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    assert_refused,
    compare_all,
    text_rows,
    tiny_model,
)

pytestmark = pytest.mark.parity


def embed(model, ids, mask):
    hidden = model.model(input_ids=ids, attention_mask=mask).last_hidden_state
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class CachesGradients:
    """As sentence-transformers does: a hook on the loss runs the model again, a row at a time."""

    def compute_loss(self, model, inputs, **_):
        chunks = list(zip(inputs["input_ids"].split(1), inputs["attention_mask"].split(1), strict=True))
        with torch.no_grad():
            vectors = torch.cat([embed(model, *chunk) for chunk in chunks])
        loss = (vectors.requires_grad_().prod(0) - 1).square().mean()
        (cached,) = torch.autograd.grad(loss, vectors)

        @torch.enable_grad()
        def replay(scale):
            for chunk, gradient in zip(chunks, cached, strict=True):
                ((embed(model, *chunk) * gradient).sum() * scale).backward()

        loss = loss.detach().requires_grad_()
        loss.register_hook(replay)
        return loss


class RunsThePromptOnce:
    def compute_loss(self, model, inputs, **_):
        prompt, rest = inputs["input_ids"][:1, :2], inputs["input_ids"][:, 2:]
        cache = model(input_ids=prompt, use_cache=True).past_key_values
        cache.batch_repeat_interleave(len(rest))
        return model(input_ids=rest, past_key_values=cache, use_cache=True).logits.square().mean()


class TilesTheLoss:
    """Each tile's backward runs at once, and only the hidden state's gradient is kept."""

    def compute_loss(self, model, inputs, **_):
        hidden = model.model(input_ids=inputs["input_ids"]).last_hidden_state * 1
        leaf = hidden.detach().requires_grad_()
        for tile, targets in zip(leaf.split(1), inputs["input_ids"], strict=True):
            (0.1 * F.cross_entropy(model.lm_head(tile)[0], targets)).backward()
        return (hidden * leaf.grad).sum()


class RunsBackwardFirst:
    def compute_loss(self, model, inputs, **kwargs):
        (0.1 * model(input_ids=inputs["input_ids"].flip(1)).logits.square().mean()).backward()
        return super().compute_loss(model, inputs, **kwargs)


class PerturbsTheEmbeddings:
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        embeddings = model.get_input_embeddings()(inputs.pop("input_ids"))
        loss = model(inputs_embeds=embeddings, **inputs, num_items_in_batch=num_items_in_batch).loss
        (gradient,) = torch.autograd.grad(loss, embeddings, retain_graph=True)
        return loss + model(inputs_embeds=embeddings + gradient, **inputs, num_items_in_batch=num_items_in_batch).loss


class RepeatsBackward:
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss, retain_graph=True)
        self.accelerator.backward(loss.square())
        return loss.detach()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, uses_grad, hidden, *_):
        ctx.block, ctx.uses_grad = block, uses_grad
        ctx.save_for_backward(hidden)
        return block(hidden)

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, grad):
        hidden = ctx.saved_tensors[0].detach().requires_grad_()
        for tile, own in zip(hidden.split(3, -2), grad.split(3, -2), strict=True):
            if ctx.uses_grad:  # which must leave the weights' gradients alone
                torch.autograd.grad(ctx.block(tile), tile, own)
            ctx.block(tile).backward(own)
        return None, None, hidden.grad


def with_tiled_mlps():
    model = small()
    for uses_grad, layer in enumerate(model.model.layers):
        block = functools.partial(type(layer.mlp).forward, layer.mlp)
        layer.mlp.forward = functools.partial(_Tiled.apply, block, uses_grad)
    return model


def frozen_at_the_bottom():
    return small().apply(lambda module: isinstance(module, torch.nn.Embedding) and module.requires_grad_(False))


small = functools.partial(tiny_model, num_hidden_layers=2)
# The last step is one micro-batch, so a second replica gets a padding batch.
BASE = Script(small, text_rows(10), args={"learning_rate": 0.02})
LOSSES = CachesGradients, RunsThePromptOnce, TilesTheLoss, RunsBackwardFirst, PerturbsTheEmbeddings, RepeatsBackward
SCRIPTS = {each.__name__: BASE.but(mixin=each) for each in LOSSES} | {
    "tiled": BASE.but(model=with_tiled_mlps),
    "frozen": BASE.but(model=frozen_at_the_bottom, mixin=CachesGradients),
}
LAYOUTS = {
    "data": {},
    "stage1": STAGE1,
    "stage2": STAGE2,
    "stage3": STAGE3,
    "context": CP2,
    "tensor": TP2,
    "sequence": SP2,
    "offload": {"offload": "optimizer,parameters,activations"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.wide(but=["stage3"])
def test_own_backward_passes_give_one_processs_update(layout, tmp_path):
    compare_all(SCRIPTS, [LAYOUTS[layout]], tmp_path, ranks=2)


@pytest.mark.wide
def test_own_backward_passes_on_two_axes(tmp_path):
    compare_all(SCRIPTS, [STAGE2 | {"sharding_parallel_degree": 2}, STAGE3 | CP2], tmp_path, ranks=4)


def test_a_late_gradient_is_not_lost_under_data_parallelism(tmp_path):
    compare_all({name: SCRIPTS[name] for name in ("tiled", "CachesGradients")}, [{}, STAGE1], tmp_path, ranks=2)


def test_a_pipeline_refuses_a_call_from_inside_backward():
    assert_refused(SCRIPTS["CachesGradients"], PP2, "from inside backward")
