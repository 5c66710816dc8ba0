import functools
import json
import re
import tempfile
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from parity import (
    ADAMW,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    WithNativeCollectives,
    assert_alike,
    assert_matches_reference,
    assert_refused,
    assert_same_updates,
    collate,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)
from pretend_gpu import Call, deadlock
from ranks import ROOT, run_ranks
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strategies.mesh.layout import Layout
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model

pytestmark = pytest.mark.parity


def schedule(name, chunks=1, stages=2):
    return {"pipeline_parallel_degree": stages, "pipeline_schedule_mode": name, "virtual_pp_degree": chunks}


SCHEDULES = [
    *(schedule(name) for name in ("FThenB", "1F1B", "Eager1F1B", "ZBH1")),
    *(schedule(name, 2) for name in ("VPP", "ZBVPP", "ZBV", "DualPipeV")),
]
TIED = family("gpt2").but(args={"max_grad_norm": 0.5})
EXPERTS = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CAUSAL = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo", "olmo2", "cohere")},
    **{name: {} for name in ("starcoder2", "smollm3", "stablelm", "gpt2", "gpt_neox", "bloom", "falcon")},
    **{name: {"sliding_window": 3} for name in ("mistral", "gemma2", "gemma3_text")},
    "granite": {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 16},
    "mixtral": EXPERTS,
}
CLASSIFIERS = ("llama", "gpt2", "bloom", "opt", "bert", "roberta", "distilbert")


def test_every_schedule_matches_one_process_down_to_a_short_last_step():
    script = TIED.but(rows=text_rows(11), args=TIED.args | {"max_steps": -1, "num_train_epochs": 1}, micro_batches=5)
    assert_matches_reference(script, *SCHEDULES, schedule("ZBH1") | {"fused_grad_accumulation": False})


@pytest.mark.parametrize("other", [{}, STAGE1, STAGE2, STAGE3, TP2, SP2], ids=str)
@pytest.mark.wide(but=["stage1"])
def test_every_schedule_composes(other):
    assert_matches_reference(TIED.but(micro_batches=6), *(each | other for each in SCHEDULES), ranks=4)


@pytest.mark.wide
def test_four_stages_with_uneven_chunks_and_left_padding():
    script = family("llama", num_hidden_layers=13).but(
        micro_batches=5, extras={"data_collator": functools.partial(collate, side="left")}
    )
    by_hand = schedule("1F1B", stages=4) | {"pipeline_layers": [1, 9, 3, 0]}
    assert_matches_reference(script, schedule("VPP", 3, 4), schedule("ZBV", 2, 4), by_hand, ranks=4)


def test_all_four_kinds_of_parallelism_at_once():
    layout = schedule("ZBV", 2) | SP2 | STAGE3
    assert_matches_reference(TIED.but(args=ADAMW | {"max_grad_norm": 0.5}), layout, ranks=8)


@pytest.mark.wide
def test_thirty_models_are_cut_with_no_code_for_their_family(tmp_path):
    scripts = {name: family(name, num_hidden_layers=3, **config) for name, config in CAUSAL.items()}
    for name in CLASSIFIERS:
        scripts[f"{name}-classifier"] = family(name, task="SequenceClassification", **CAUSAL.get(name, {}))
    scripts["bert-masked"] = family("bert", task="MaskedLM")

    def train_all(layout, side):
        return {name: script.outcome(layout, tmp_path / name / side) for name, script in scripts.items()}

    (want,) = run_ranks(1, train_all, None, "twin")
    for got in run_ranks(2, train_all, PP2, "ours"):
        assert_alike(got, want)
    for name in scripts:
        assert_same_updates(tmp_path / name / "ours", tmp_path / name / "twin", 1e-3)


class Leaky(torch.nn.Module):
    """Its layers hand each other a tensor through an attribute."""

    _no_split_modules = ("Layer",)

    class Layer(torch.nn.Linear):
        def forward(self, hidden, notes):
            vars(notes).setdefault("first", super().forward(hidden))
            return super().forward(hidden) + notes.first

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(67, 8)
        self.layers = torch.nn.ModuleList(self.Layer(8, 8) for _ in range(2))

    def forward(self, input_ids):
        hidden, notes = self.embedding(input_ids), types.SimpleNamespace()
        for layer in self.layers:
            hidden = layer(hidden, notes)
        return hidden


@pytest.mark.parametrize(
    ("build", "settings", "cause"),
    [
        (Leaky, {}, "state crosses its layers unseen"),
        (tiny_model, {"virtual_pp_degree": 3}, "it has 4 layers"),
        (tiny_model, {"pipeline_layers": [2, 3]}, "adds up to 5"),
        (lambda: torch.nn.Linear(2, 2), {}, "no stack of layers"),
    ],
)
def test_what_cannot_be_cut_is_refused(build, settings, cause):
    options = ParallelOptions(**PP2, **settings)
    assert options.resolve(2) == Layout(pipeline=2)
    with pytest.raises(ValueError, match=f"cannot be cut.*({cause}).*stage3"):
        plan_model(build(), options, Layout(pipeline=2))


def test_the_trial_run_needs_no_gpu_kernels():
    model = tiny_model()
    model.config._attn_implementation = "flash_attention_2"
    options = ParallelOptions(**PP2)
    assert plan_model(model, options, options.resolve(2)).pipeline.cut() == [range(2), range(2, 4)]
    assert model.config._attn_implementation == "flash_attention_2"


def test_a_refusal_reaches_every_rank():
    assert_refused(Script(), PP2 | {"virtual_pp_degree": 3}, "it has 4 layers")


def test_the_schedule_in_the_docs_trains():
    page = (ROOT / "docs" / "pipelines.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "@register" in block]

    class Registering(Script):
        def trainer(self, layout, folder):
            exec(code, {})
            return super().trainer(layout, folder)

    assert_matches_reference(Registering(), schedule("TwoInFlight"))


def peak_live_activations(trainer):
    """The most elements that autograd holds at once, weights aside."""
    live = [0, 0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            size = 0 if isinstance(tensor, torch.nn.Parameter) else tensor.numel()
            live[:] = live[0] + size, max(live[1], live[0] + size)
            weakref.finalize(self, lambda: live.__setitem__(0, live[0] - size))

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        trainer.train()
    assert live[0] == 0
    return live[1]


def test_live_activations_grow_with_micro_batches_under_gpipe_and_not_under_1f1b():
    rows = [{"input_ids": [3] * 8, "labels": [3] * 8}] * 32

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            scripts = [Script(rows=rows, args={"max_steps": 1}, micro_batches=count) for count in (4, 16)]
            return [[peak_live_activations(s.trainer(schedule(name), folder)) for s in scripts] for name in names]

    names = ("1F1B", "GPipe")
    for (few, many), (gpipe_few, gpipe_many) in run_ranks(2, measure):
        assert few == many
        assert gpipe_many == 4 * gpipe_few


@pytest.mark.parametrize(("stage", "weights", "gradients"), [(STAGE1, 4, 4), (STAGE2, 4, 1), (STAGE3, 2, 1)])
@pytest.mark.wide(but=["stage2"])
def test_a_stage_keeps_its_memory_promise_under_a_zero_bubble_pipeline(stage, weights, gradients):
    def watch(trainer):
        from strategies.ops.weight_gradients import WeightGradients

        wholes, peaks, accumulate = set(), [0, 0], WeightGradients._accumulate

        def look(*_):
            peaks[0] = max(peaks[0], sum(weight.untyped_storage().size() > 0 for weight in wholes))
            peaks[1] = max(peaks[1], sum(weight.grad is not None for weight in wholes))

        for layer in trainer.model.model.layers:
            layer.mlp.register_forward_pre_hook(lambda mlp, _: (wholes.add(mlp.up_proj.weight), look(), None)[-1])
        WeightGradients._accumulate = lambda *args: (accumulate(*args), look())
        trainer.train()
        return peaks

    script = family("llama", num_hidden_layers=8).but(micro_batches=8)
    for num_weights, num_gradients in on_ranks(script, schedule("ZBH1") | stage, watch, ranks=4):
        assert 1 <= num_weights <= weights
        assert num_gradients == gradients


def record_transfers(trainer):
    """Every call on a process group, in the order in which this rank's host makes it."""
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                at = next(index for index, each in enumerate(args) if isinstance(each, torch.ScriptObject))
                group, (tensor, *_) = dist.ProcessGroup.unbox(args[at]), tree_leaves(args)
                name = "recv" if func._opname == "recv_" else func._opname
                ranks = dist.get_process_group_ranks(group)
                peers = (ranks[args[at + 1]],) if name in ("send", "recv") else tuple(ranks)
                calls.append(Call(name, group.group_name, peers, (tuple(tensor.shape), tensor.dtype)))
            return NotImplemented if DTensor in types else func(*args, **kwargs or {})

    with Recording():
        trainer.train()
    return calls


def replay(ranks):
    """Where ranks are stuck, if the calls on their CPU groups block as well."""
    return deadlock([[[call] for call in calls] for calls in ranks])


@pytest.mark.parametrize("layout", [schedule("ZBV", 2) | STAGE3, schedule("VPP", 2) | SP2], ids=str)
def test_collectives_beside_a_pipeline_finish_under_nccls_rules(layout):
    ranks = on_ranks(WithNativeCollectives(family("gpt2").model), layout, record_transfers, ranks=4)
    assert {"send", "_allgather_base_", "_reduce_scatter_base_"} <= {call.name for call in ranks[0]}
    assert not replay(ranks)


@pytest.mark.parametrize("layout", [schedule("1F1B", 1, 3), schedule("VPP", 2, 3), schedule("ZBV", 2, 3)], ids=str)
def test_the_calls_of_real_ranks_finish_under_nccls_rules(layout):
    script = WithNativeCollectives(family("gpt2", num_hidden_layers=6).model).but(
        micro_batches=5, args={"eval_strategy": "steps", "eval_steps": 1}, extras={"eval_dataset": text_rows(3)}
    )
    ranks = on_ranks(script, layout, record_transfers, ranks=3)
    assert any(call.payload[1] == torch.int64 for call in ranks[1]), "shape headers"
    is_tied_across_ranks = layout["pipeline_schedule_mode"] != "ZBV"
    assert any(call.payload[0] == (67, 32) for call in ranks[0]) == is_tied_across_ranks
    assert not replay(ranks)
    # The replay can fail: it does where rank 1 sends back before it has received anything.
    first_send_back = next(i for i, call in enumerate(ranks[1]) if (call.name, call.peers) == ("send", (0,)))
    ranks[1].insert(0, ranks[1].pop(first_send_back))
    assert replay(ranks)


def test_a_real_step_is_drawn_and_traced(tmp_path):
    def record(trainer):
        trainer.train()
        return trainer.pipeline_timeline()

    timeline, _ = on_ranks(Script(), schedule("ZBH1"), record)
    assert [len(jobs) for jobs in timeline.ranks] == [12, 12]
    assert 0 < timeline.idle_share < 1
    assert "W3" in timeline.text() and "<svg" in timeline._repr_svg_()
    timeline.save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == 24 and all(event["dur"] > 0 for event in events)
