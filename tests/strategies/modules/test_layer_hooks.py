"""A layer's hooks run in the order of the two lists, whichever was registered first."""

import random

import pytest
import torch
from parity import SP2, STAGE3, family, on_ranks
from torch import nn

from strategies.modules.layer_hooks import AFTER_LAYER, BEFORE_LAYER, Party, after_layer, before_layer


@pytest.mark.parametrize(("add", "order"), [(before_layer, BEFORE_LAYER), (after_layer, AFTER_LAYER)])
def test_any_order_of_registration_gives_the_lists_order(add, order):
    for seed in range(10):
        layer = nn.Identity()
        ran = []
        for party in random.Random(seed).sample(order, len(order)):
            add(layer, party, lambda *_, party=party, ran=ran: ran.append(party))
        layer(torch.ones(1))
        assert ran == list(order)


def test_the_users_hooks_and_those_of_one_party_keep_their_order():
    layer = nn.Identity()
    ran = []
    layer.register_forward_pre_hook(lambda *_: ran.append("user 1"))
    layer.register_forward_pre_hook(lambda *_: ran.append("user 0"), prepend=True)
    removed = before_layer(layer, Party.TOKEN_MAP, lambda *_: ran.append("removed"))
    before_layer(layer, Party.SEQUENCE, lambda *_: ran.append("sequence 0"))
    removed.remove()
    before_layer(layer, Party.CONTEXT, lambda _, args, kwargs: ran.append("context"), with_kwargs=True)
    before_layer(layer, Party.SEQUENCE, lambda *_: ran.append("sequence 1"))
    layer(torch.ones(1))
    assert ran == ["context", "user 0", "user 1", "sequence 0", "sequence 1"]


@pytest.mark.parametrize("layout", [SP2, {"context_parallel_degree": 2}], ids=["sequence", "context"])
def test_fsdp2_sees_the_last_layers_output_before_it_becomes_a_stand_in(layout):
    def owners(trainer):
        hooks = trainer._get_parallel().split.structure.layers[-1]._forward_hooks.values()
        return [getattr(hook, "func", hook).__module__.split(".")[0] for hook in hooks]

    found = on_ranks(family("llama"), layout | STAGE3, owners, ranks=4)
    assert found[0] == ["torch", "strategies", "strategies"]
