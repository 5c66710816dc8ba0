"""The planner tells a model that cannot be traced from a bug of ours."""

import pytest
from parity import tiny_model

from trainer_ext.planner import tracing
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.usage import Setting


def test_a_bug_of_ours_is_raised_as_itself(monkeypatch):
    monkeypatch.setattr(tracing, "_size", None)
    with pytest.raises(TypeError, match="'NoneType' object is not callable"):
        Profile(tiny_model(), Setting(8, is_gpu=False))


def test_a_layer_that_needs_real_values_is_priced_without_a_trace():
    model = tiny_model()
    for layer in model.model.layers:
        layer.mlp.forward = lambda hidden: hidden * hidden.sum().item()
    profile = Profile(model, Setting(8, is_gpu=False))
    assert not profile.is_traced
    assert "cannot be traced" in profile.limits["pipeline"]
