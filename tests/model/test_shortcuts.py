"""Work that a step leaves out: padding, dense masks, full logits, casts, recomputation and the host's."""

import collections
import copy
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from instruments import count_as_known
from parity import (
    PP2,
    SP2,
    STAGE3,
    TP2,
    Script,
    assert_matches_reference,
    assert_refused,
    collate,
    compare_all,
    family,
    on_ranks,
    packed,
    text_rows,
    tiny_model,
)
from ranks import DEVICE, run_ranks
from torch.utils._python_dispatch import TorchDispatchMode

from strategies.mesh.collectives import Group
from strategies.modules.stack import ModelStructure
from strategies.ops import attention, cross_entropy, tiled_attention
from strategies.tensors.token_map import find_documents
from trainer_ext.model.fast_paths.linear_trial import try_linear_layers
from trainer_ext.model.fast_paths.token_trial import try_token_map

pytestmark = pytest.mark.parity
ZBH1 = PP2 | {"pipeline_schedule_mode": "ZBH1"}
SKIP = {"skip_padding": True}
LEFT = {"data_collator": functools.partial(collate, side="left")}
small = functools.partial(family, num_hidden_layers=2)


class Operators(TorchDispatchMode):
    """Notes the name of each operator, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func._opname, [tuple(each.shape) for each in args if isinstance(each, torch.Tensor)]))
        return func(*args, **kwargs or {})

    def count(self, names, shape):
        return sum(name in names.split() and shape in shapes for name, shapes in self.calls)


@pytest.mark.parametrize("path", ["_one_by_one", "_in_batches"])
def test_documents_attend_as_the_dense_mask_does(monkeypatch, path):
    monkeypatch.setattr(tiled_attention, "_one_by_one", getattr(tiled_attention, path))
    monkeypatch.setattr(tiled_attention, "_MIN_BLOCK", 2)
    monkeypatch.setattr(tiled_attention, "_MIN_BATCHED_LENGTH", 3)
    source, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(60):
        rows, length, window = source.randint(1, 3), source.randint(2, 12), source.choice([None, 1, 3, 5])
        places, ids = torch.arange(length), None
        edges = torch.tensor([sorted(source.sample(range(length + 1), 2)) for _ in range(rows)])
        is_real = (places >= edges[:, :1]) & (places < edges[:, 1:])
        is_seen = (places <= places[:, None]) & (places > places[:, None] - (window or length))
        if source.random() < 0.3:
            is_real, ids = torch.ones_like(is_real), torch.randint(2, (rows, length), generator=generator).cumsum(1)
            is_seen = is_seen & (ids[:, None] == ids[:, :, None])
        documents = find_documents(is_real, ids, torch.ones_like(is_real), torch.device("cpu"))
        inputs = [torch.randn(rows, heads, length, 4, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
        got = attention.attend(*inputs, attention.replace(documents, window=window), 0.3)
        mask = (is_seen & is_real[:, None])[:, None]
        want = F.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True).transpose(1, 2)
        torch.testing.assert_close(*([each, *torch.autograd.grad(each.sin().sum(), inputs)] for each in (got, want)))


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("qwen3", {}, None),
        ("gemma3_text", {"sliding_window": 3}, None),
        ("gpt2", {}, None),
        ("mixtral", {"num_local_experts": 2}, None),
        ("mixtral", {"num_local_experts": 2, "output_router_logits": True}, None),
        ("llama", {"task": "SequenceClassification"}, None),
        ("llama", {"output_hidden_states": True}, "need full rows"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "mix tokens|raised"),
        ("llama", {"attn_implementation": "eager"}, "sdpa"),
        ("bert", {"task": "MaskedLM"}, "not plain causal"),
    ],
)
def test_a_trial_tells_which_models_can_skip_padding(name, config, reason):
    model, state = tiny_model(name, **config), torch.get_rng_state()
    verdict = try_token_map(ModelStructure.of(model), torch.device("cpu"))
    assert torch.equal(state, torch.get_rng_state())
    if reason is None:
        assert (verdict.loss, verdict.prefixes) == (None, None)
        assert (verdict.routers is None) == (name == "mixtral")
    else:
        assert any(each in verdict.layers for each in reason.split("|"))


def test_a_layer_that_counts_positions_itself_is_found():
    class Counts(torch.nn.Module):
        def forward(self, hidden):
            return hidden * (1 + torch.arange(hidden.shape[1]) // 8192)[:, None]

    model = tiny_model()
    model.model.layers[2].mlp.act_fn = Counts()
    assert "positions from their input's shape" in try_token_map(ModelStructure.of(model), torch.device("cpu")).layers


def scoring_pads(rows):
    batch = collate(rows)
    batch["labels"][batch["attention_mask"] == 0] = 2
    batch["labels"][:, -1] = -100
    return batch


def with_a_hole(rows):
    batch = collate(rows)
    batch["attention_mask"][0, 1] = 0
    return batch


class ReadsEveryPosition:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + outputs.logits.square().mean()


def test_skipping_padding_keeps_the_result(tmp_path):
    windowed, fully_labelled = (
        small("gemma2", sliding_window=3),
        [dict.fromkeys(r, r["input_ids"]) for r in text_rows()],
    )
    scripts = {
        "left, with a scored pad": small("llama").but(rows=fully_labelled, extras=LEFT),
        "scored pads in a window": windowed.but(extras={"data_collator": scoring_pads}),
        "packed in a window": windowed.but(extras={"data_collator": packed}),
        "hole": small("qwen3").but(extras={"data_collator": with_a_hole}),
        "own loss": windowed.but(mixin=ReadsEveryPosition),
        "recomputed": small("gpt2").but(args={"activation_checkpointing": True}),
    }
    compare_all(scripts, [STAGE3, SP2, ZBH1], tmp_path, ranks=2)


def tokens_in_products(trainer):
    """Of the first micro-batch. Also whether any tensor had the shape of its mask."""
    with Operators() as seen:
        trainer.train()
    rows = next(shapes[0][0] for name, shapes in seen.calls if name == "mm" and shapes[1] == (32, 44))
    return rows, any(shape[-2:] == (13, 13) for _, shapes in seen.calls for shape in shapes)


def test_layers_multiply_real_tokens_unless_someone_could_tell(tmp_path):
    def hooked():
        model = tiny_model()
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output)
        return model

    rows = [{"input_ids": [5] * count, "labels": [5] * count} for count in (13, 4)]
    script = Script(rows=rows, args={"max_steps": 1}, micro_batches=1)
    dropping = script.but(model=functools.partial(tiny_model, dropout=0.1))
    runs = [
        (script, None, (26, True)),
        (script, SKIP, (17, False)),
        (script.but(mixin=ReadsEveryPosition), SKIP, (17, False)),
        (dropping, {"skip_padding": False}, (26, True)),
        (dropping, {}, (17, True)),  # with dropout, a CPU builds the longest document's scores
    ]
    if DEVICE == "cpu":  # a GPU keeps its mask for short rows in fp32
        runs += [(script, {}, (17, False)), (script, {"skip_padding": False}, (26, False))]
        runs += [(each, {}, (26, False)) for each in (script.but(mixin=ReadsEveryPosition), script.but(model=hooked))]
    (found,) = run_ranks(1, lambda: [tokens_in_products(each.trainer(layout, tmp_path)) for each, layout, _ in runs])
    assert [rows for rows, _ in found] == [rows for *_, (rows, _) in runs]
    assert DEVICE != "cpu" or found == [expected for *_, expected in runs]


def test_what_cannot_be_left_out_is_refused():
    assert_refused(family("llama", attn_implementation="eager"), SKIP, "skip_padding=True cannot", "sdpa")
    assert_refused(Script(), {"recompute": "all"}, 'It can be "selective"')


class OnlyAdds:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, inputs, False, num_items_in_batch)


@pytest.mark.parametrize(("mixin", "num_full"), [(None, 0), (OnlyAdds, 0), (ReadsEveryPosition, 4)])
def test_the_head_multiplies_each_token_once(mixin, num_full):
    def count(trainer):
        cross_entropy.CHUNK_ELEMENTS = 5 * 67
        with Operators() as seen:
            trainer.train()
        products = [shapes[0][0] for name, shapes in seen.calls if name == "mm" and shapes[1] == (32, 67)]
        return sum(rows for rows in products if rows <= 5), products.count(16)

    rows = [{"input_ids": [5] * 8, "labels": [5] * 8}] * 8
    # A loss that reads the logits is found out in the first micro-batch, and pays twice only there.
    expected = (14 if num_full else 4 * 14), num_full
    assert on_ranks(Script(rows=rows, args={"max_steps": 1}, mixin=mixin), {}, count, ranks=1) == [expected]


def test_a_weight_is_cast_once_a_step_unless_the_user_may_change_it(tmp_path):
    class Halves(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, model, **kwargs):
            model.model.layers[0].mlp.down_proj.weight.data.mul_(0.5)

    def count(trainer):
        with Operators() as seen:
            trainer.train()
        return sum(name == "_to_copy" and shapes == [(32, 44)] for name, shapes in seen.calls)

    script = small("llama").but(args={"bf16": True})
    casts_of_gradients = 2 * 2 if DEVICE == "cpu" else 0
    assert on_ranks(script, {}, count, ranks=1) == [2 * 2 + casts_of_gradients]  # layers, times steps
    assert_matches_reference(script.but(extras={"callbacks": [Halves]}), {}, ranks=1, tolerance=1e-2)


@pytest.mark.wide
def test_sharding_gathers_in_bf16_what_autocast_would_cast():
    def run(trainer):
        seen, layer = {}, trainer.model.model.layers[0]

        def note(*_):
            seen.update({name.split(".")[-2]: each.dtype.itemsize for name, each in layer.named_parameters()})

        with layer.mlp.register_forward_hook(note):
            trainer.train()
        with torch.no_grad():  # outside autocast
            outside = trainer.model.model(torch.tensor([[5, 6]], device=DEVICE))[0].dtype
        return {name for name, size in seen.items() if size == 4}, outside

    script = small("llama").but(args={"bf16": True})
    assert on_ranks(script, STAGE3, run) == [({"input_layernorm", "post_attention_layernorm"}, torch.float32)] * 2
    assert_matches_reference(script, {"sharding": "stage1"}, STAGE3 | SP2, STAGE3 | ZBH1, ranks=4, tolerance=1e-2)


def test_a_router_that_needs_fp32_is_not_gathered_in_bf16():
    class Router(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.uncast, self.read = (torch.nn.Linear(44, 44) for _ in range(3))

        def forward(self, hidden):
            with torch.autocast("cpu", enabled=False):
                hidden = self.uncast(hidden.float())
            return self.plain(self.read(hidden)) * self.read.weight.float().norm()

    def always_cast():
        count_as_known(__name__)  # a layer with a user's code is left alone altogether
        model = tiny_model()
        router = model.model.layers[0].mlp.act_fn = Router()
        found = try_linear_layers(ModelStructure.of(model)).always_cast
        return [name for name, module in router.named_children() if module in found]

    assert run_ranks(1, always_cast) == [["plain"]]


def test_selective_recomputation_repeats_no_product_and_keeps_less(tmp_path):
    selective = {"recompute": "selective"}
    assert_matches_reference(small("llama"), selective | STAGE3, selective | SP2, selective | ZBH1)

    def measure(layout, **args):
        trainer = small("llama").but(args={"max_steps": 1} | args, micro_batches=1).trainer(layout, tmp_path)
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        with profiler:
            trainer.train()
        counts = collections.Counter(event.name for event in profiler.events())
        return counts["aten::mm"] + counts["aten::addmm_"], counts["aten::silu"]

    ((plain, kept, recomputed),) = run_ranks(
        1, lambda: (measure({}), measure(selective), measure({}, activation_checkpointing=True))
    )
    assert plain[0] == kept[0] < recomputed[0]
    assert plain[1] < kept[1]


def train_and_count_graphs(trainer):
    counters = torch._dynamo.utils.counters
    torch._dynamo.reset()
    counters.clear()
    trainer.train()
    if hasattr(trainer, "generate"):
        assert not counters["graph_break"], list(counters["graph_break"])
        assert counters["frames"]["ok"] == counters["frames"]["total"] == counters["stats"]["unique_graphs"]
        assert 0 < counters["stats"]["unique_graphs"] <= 3  # for eight lengths


@pytest.mark.parametrize(
    ("name", "layout", "args"),
    [
        ("llama", STAGE3, {"activation_checkpointing": True}),
        ("olmo2", TP2, {}),
        ("llama", SP2 | {"recompute": "selective"}, {}),
        ("gpt2", ZBH1, {}),
        ("llama", {"context_parallel_degree": 2}, {}),
    ],
)
@pytest.mark.wide(but=["layout3", "layout4"])
def test_a_compiled_layer_is_one_graph_at_any_length(name, layout, args):
    class CompiledOnLayouts(Script):
        def trainer(self, layout, folder):
            compiling = {} if layout is None else {"torch_compile_backend": "aot_eager"}
            return Script.trainer(self.but(args=args | compiling), layout, folder)

    rows = [
        row for count in range(5, 13) for row in text_rows(1, lengths=(count, count + 1)) + text_rows(1, lengths=(3, 4))
    ]
    args = args | {"train_sampling_strategy": "sequential"}
    assert_matches_reference(CompiledOnLayouts(small(name).model, rows, run=train_and_count_graphs), layout)


def test_a_copy_of_a_compiled_model_has_its_own_weights():
    def run(trainer):
        ids, twin = torch.tensor([[5, 6, 7]], device=DEVICE), copy.deepcopy(trainer.model)
        before = twin(ids).logits
        for parameter in trainer.model.parameters():
            parameter.data.zero_()
        twin(ids).logits.sum().backward()
        return torch.equal(twin(ids).logits, before), [
            all(p.grad is None for p in m.parameters()) for m in (trainer.model, twin)
        ]

    script = family("llama", num_hidden_layers=1).but(args={"torch_compile_backend": "eager"})
    assert on_ranks(script, {}, run, ranks=1) == [(True, [True, False])]


def test_an_ordinary_step_has_one_all_reduce_of_flags_and_pickles_no_batch():
    def count(trainer):
        calls, marks, step = collections.Counter(), [], trainer.get_batch_samples
        for name in ("any", "broadcast_object"):
            real = getattr(Group, name)
            setattr(Group, name, lambda *args, name=name, real=real: (calls.update([name]), real(*args))[1])
        trainer.get_batch_samples = lambda *args: (marks.append(calls.copy()), step(*args))[1]
        trainer.train()
        # Before the first step, the ranks also compare their hooks.
        return [dict(after - before) for before, after in itertools.pairwise(marks[1:])]

    script = small("llama").but(args={"max_steps": 3, "logging_steps": 100})
    assert on_ranks(script, TP2, count, ranks=4) == [[{"any": 1}]] * 4


def test_a_flag_that_one_rank_sets_late_stops_all_after_the_next_step():
    def run(trainer):
        def signalled(*_):
            trainer.control.should_training_stop |= trainer.args.process_index == 1 and trainer.state.global_step == 0

        trainer.create_optimizer().register_step_post_hook(signalled)
        trainer.train()
        return trainer.state.global_step

    assert on_ranks(small("llama").but(args={"max_steps": 3, "logging_steps": 100}), {}, run) == [2, 2]
