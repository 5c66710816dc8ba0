"""A trial tells a model that cannot be split from a bug of ours, which is raised."""

import threading

import pytest
import torch
from families import small_model
from parity import CP2, Script, on_ranks
from torch import nn

from strategies.context import mixers
from strategies.context.attention import Ulysses
from strategies.expert import trial as expert_trial
from strategies.modules.overlay import Overlay
from strategies.refusal import Refusal
from strategies.tensor import experts, linears
from strategies.tensor.search import finder, proof, recording, token_split
from strategies.trials.harness import Failure, attempt, calls_foreign_code, gradients_of, run_trial
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model

TENSOR = ParallelOptions(tensor_parallel_degree=2)
SEQUENCE = ParallelOptions(tensor_parallel_degree=2, sequence_parallel=True)
CONTEXT = ParallelOptions(context_parallel_degree=2)
EXPERT = ParallelOptions(expert_parallel_degree=2)


def ours(source, **names):
    """A function that the harness takes for the library's."""
    return eval(f"lambda *args, **kwargs: {source}", {"__name__": "strategies.planted", "torch": torch, **names})


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self):
        return self.function()


def plan(model, options):
    return plan_model(model, options, options.resolve(2), may_refuse=lambda _: True)


def test_a_trial_draws_the_same_numbers_and_leaves_the_users_alone():
    drawn = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        drawn.append(run_trial(lambda: torch.rand(3)))
        assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(*drawn)


def test_a_trial_sets_its_own_grad_mode():
    with torch.inference_mode():
        assert run_trial(lambda: (torch.ones(1, requires_grad=True) * 2).requires_grad)
    assert run_trial(torch.is_grad_enabled, has_gradients=False) is False


def test_a_refusal_is_a_failure_with_its_words():
    def refuse():
        raise Refusal("it has no layers")

    assert attempt(refuse) == Failure("it has no layers")
    assert not attempt(refuse)


@pytest.mark.parametrize(
    ("step", "phrase"),
    [
        (ours("model()", model=Calls(lambda: 1 / 0)), "ZeroDivisionError"),
        (ours("model(torch.ones(3))", model=nn.Linear(2, 2)), "RuntimeError"),
        (ours("model()", model=Calls(lambda: Overlay(nn.Identity()).missing)), "AttributeError"),
        (ours("of([torch.ones((), requires_grad=True)], [torch.ones(1)])", of=gradients_of), "RuntimeError"),
        (calls_foreign_code(ours("len(1)")), "TypeError"),
    ],
)
def test_an_error_of_the_models_is_a_failure(step, phrase):
    assert phrase in attempt(step).reason


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        (ours("1 / 0"), ZeroDivisionError),
        (ours("model()", model=Calls(ours("{}[0]"))), KeyError),  # in a hook, say
        (ours("model.wieght", model=nn.Linear(2, 2)), AttributeError),
        (ours("model.get_submodule('missing')", model=nn.Linear(2, 2)), AttributeError),
        (calls_foreign_code(ours("undefined")), NameError),
    ],
)
def test_an_error_of_ours_is_raised(step, kind):
    with pytest.raises(kind):
        run_trial(step)


def test_under_a_mode_an_error_belongs_to_whoever_made_the_call():
    with recording._ReplayMode(print):
        assert isinstance(attempt(ours("model()", model=Calls(lambda: torch.ones(2) + torch.ones(3)))), Failure)
        with pytest.raises(RuntimeError, match="size of tensor"):
            attempt(ours("torch.ones(2) + torch.ones(3)"))


@pytest.mark.parametrize(
    ("family", "options", "owner", "name"),
    [
        ("falcon", TENSOR, linears, "is_close"),
        ("mixtral", TENSOR, recording.Recording, "_record_product"),
        ("mixtral", TENSOR, finder, "find_regions"),
        ("mixtral", TENSOR, proof, "_own"),
        ("mixtral", TENSOR, experts, "is_close"),
        ("mixtral", SEQUENCE, token_split._Replay, "run"),
        ("mixtral", SEQUENCE, token_split._Replay, "_multiply"),
        ("llama", CONTEXT, mixers.MixerFinder, "__call__"),
        ("llama", CONTEXT, mixers._NoPositions, "__torch_function__"),
        ("llama", CONTEXT, mixers, "_is_token_wise"),
        ("mixtral", EXPERT, expert_trial, "run_as_top_1"),
    ],
)
def test_a_bug_in_a_trial_comes_out_as_itself(family, options, owner, name, monkeypatch):
    model = small_model(family, num_hidden_layers=1)
    monkeypatch.setattr(owner, name, ours("{}['planted']"))
    with pytest.raises(KeyError, match="planted"):
        plan(model, options)


def test_a_bug_in_the_trial_across_ranks_comes_out_as_itself():
    def build():
        Ulysses._to_rows = ours("{}['planted']")
        return small_model("llama", num_hidden_layers=1)

    with pytest.raises(AssertionError, match=r"KeyError: 'planted'\s*$"):  # the end of a rank's traceback
        on_ranks(Script(build), CP2, lambda trainer: trainer.train())


def raises_in_forward(model):
    model.transformer.ln_f = Calls(None)


def returns_a_dict(model):
    layer = model.transformer.h[0]
    layer.__class__ = type("Named", (type(layer),), {"forward": lambda self, hidden, **_: {"hidden": hidden}})


def cannot_be_copied(model):
    model.lock = threading.Lock()


@pytest.mark.parametrize("options", [TENSOR, CONTEXT], ids=["tensor", "context"])
@pytest.mark.parametrize(
    ("change", "phrase"),
    [(raises_in_forward, "TypeError"), (returns_a_dict, "don't return the hidden state"), (cannot_be_copied, "pickle")],
)
def test_a_model_that_a_trial_cannot_run_is_refused(change, phrase, options):
    model = small_model("bloom", num_hidden_layers=1)
    change(model)
    with pytest.raises(Refusal, match=phrase):
        plan(model, options)
