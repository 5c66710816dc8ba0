"""Rows that begin alike compute that beginning once, and train as if each had computed its own."""

import functools
import itertools
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from parity import (
    CP2,
    PP2,
    SP2,
    STAGE3,
    TP2,
    VOCABULARY,
    Script,
    assert_alike,
    assert_refused,
    assert_same_updates,
    collate,
    packed,
    tiny_model,
)
from ranks import run_ranks

from strategies.modules.stack import ModelStructure
from strategies.ops import attention, cross_entropy, tiled_attention
from strategies.tensors import prefixes
from strategies.tensors.token_map import find_documents
from trainer_ext.model.fast_paths import token_counts
from trainer_ext.model.fast_paths.token_trial import try_token_map
from trainer_ext.model.summary import describe

pytestmark = pytest.mark.parity
CPU = torch.device("cpu")
SHARE = {"share_prefixes": True}


def traps(num_batches=4):
    """Micro-batches of six rows, all labelled, so that a token where rows branch has several labels."""
    generator = np.random.default_rng(0)
    rows = []
    for _ in range(num_batches):
        stem, ending, other = (generator.integers(3, VOCABULARY, count).tolist() for count in (12, 5, 5))
        equal_rows = [stem + ending] * 2
        prefix_of_another, same_length, at_other_positions = stem[:10], stem + other, ending[:1] + stem
        branching_earlier = stem[:9] + other + ending
        rows += [*equal_rows, prefix_of_another, same_length, at_other_positions, branching_earlier]
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def sharing(name="llama", collator=collate, args=None, **config):
    settings = {"per_device_train_batch_size": 6, "train_sampling_strategy": "sequential", "learning_rate": 0.03}
    model = functools.partial(tiny_model, name, **{"num_hidden_layers": 2} | config)
    return Script(model, traps(), settings | (args or {}), extras={"data_collator": collator}, micro_batches=2)


def left_padded(rows):
    return collate(rows, side="left")


def with_positions(rows):
    batch = left_padded(rows)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def with_token_types(rows):
    batch = collate(rows)
    return batch | {"token_type_ids": torch.arange(len(rows))[:, None].expand_as(batch["input_ids"]).clone()}


def without_padding(rows):
    return collate([{name: ids[:10] for name, ids in row.items()} for row in rows])


# Of the 6 x 19 slots, 93 are real. The second of two equal rows still computes its last token.
REAL = 93 / 114
DISTINCT = (17 + 1 + 0 + 5 + 13 + 10) / 114


def computed_shares(scripts, layouts, folder, ranks):
    """Requires the upstream Trainer's results. Returns the logged share of slots, by script and layout."""

    def train(script, layout, folder):
        shares = []

        def run(trainer):
            result = script.run(trainer) if script.run else trainer.train().training_loss
            shares.append(trainer.state.log_history[0].get("tokens/computed_share"))
            return result

        return script.but(run=run).outcome(layout, folder), shares[0]

    def train_all(layout, side):
        return {name: train(script, layout, folder / name / side) for name, script in scripts.items()}

    (want,) = run_ranks(1, train_all, None, "twin")
    everyones = run_ranks(ranks, lambda: [train_all(layout, str(i)) for i, layout in enumerate(layouts)])
    for name, index in itertools.product(scripts, range(len(layouts))):
        for outcomes in everyones:
            assert_alike(outcomes[index][name][0], want[name][0], where=f"{name} on {layouts[index]}")
        assert_same_updates(folder / name / str(index), folder / name / "twin", 1e-3)
    return {name: [each[name][1] for each in everyones[0]] for name in scripts}


@pytest.mark.parametrize("path", ["_one_by_one", "_in_batches"])
def test_shared_tokens_attend_as_whole_rows_do(monkeypatch, path):
    monkeypatch.setattr(tiled_attention, "_one_by_one", getattr(tiled_attention, path))
    monkeypatch.setattr(tiled_attention, "_MIN_BLOCK", 2)
    monkeypatch.setattr(tiled_attention, "_MIN_BATCHED_LENGTH", 3)
    monkeypatch.setattr(prefixes, "MIN_PREFIX", 1)
    source, generator = random.Random(0), torch.Generator().manual_seed(0)
    num_shared = 0
    for _ in range(80):
        rows, length, window = source.randint(2, 6), source.randint(3, 10), source.choice([None, 1, 3])
        places = torch.arange(length)
        starts = torch.tensor([[source.choice([0, 0, 1])] for _ in range(rows)])
        is_real = (places >= starts) & (places < torch.tensor([[source.randint(2, length)] for _ in range(rows)]))
        positions = (places - starts * source.randint(0, 1)).clamp(min=0)
        ids = (torch.rand(rows, length, generator=generator) < 0.2).long()
        documents = find_documents(is_real, None, torch.ones_like(is_real), CPU)
        if (shared := prefixes.share_prefixes(documents, ids, positions)) is None:
            continue
        num_shared += 1

        tables = [torch.randn(2 * length, heads, 4, generator=generator, requires_grad=True) for heads in (4, 2, 2)]
        in_rows = [table[2 * positions + ids] for table in tables]
        is_seen = (places <= places[:, None]) & (places > places[:, None] - (window or length)) & is_real[:, None]
        inputs = [each.transpose(1, 2) for each in in_rows]
        want = F.scaled_dot_product_attention(*inputs, is_seen[:, None], scale=0.3, enable_gqa=True)
        want = want.transpose(1, 2).flatten(0, 1)[shared.slots]
        inputs = [each.flatten(0, 1)[shared.documents.order].transpose(0, 1)[None] for each in in_rows]
        got = attention.attend(*inputs, replace(shared.documents.in_order(), window=window), 0.3)[0, shared.tokens]
        gradients = [torch.autograd.grad(each.sin().sum(), tables, retain_graph=True) for each in (got, want)]
        torch.testing.assert_close([got, gradients[0]], [want, gradients[1]], rtol=1e-4, atol=1e-4)
    assert num_shared > 50


def test_a_prefix_that_would_not_pay_is_not_shared():
    def num_computed(prefix, length):
        ids = torch.arange(2 * length).view(2, length)
        ids[1, :prefix] = ids[0, :prefix]
        is_real = torch.ones_like(ids, dtype=torch.bool)
        documents = find_documents(is_real, None, is_real, CPU)
        shared = prefixes.share_prefixes(documents, ids, torch.arange(length).expand(2, -1))
        return shared and shared.documents.texts.total

    assert [num_computed(7, 12), num_computed(8, 12), num_computed(20, 400)] == [None, 16, None]


def test_many_rows_add_their_gradients_to_a_token_in_fp32():
    token = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    prefixes.repeat_tokens(token, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert token.grad.item() == 1024  # in bf16, the sum would stop at 256


def in_small_chunks(trainer):
    with mock.patch.object(cross_entropy, "CHUNK_ELEMENTS", 7 * VOCABULARY):
        return trainer.train().training_loss


def test_one_process_shares_by_default_and_keeps_the_result(tmp_path):
    mixture = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    scripts = {
        "plain": sharing(),
        "absolute positions": sharing("gpt2"),
        "a window that ends inside the prefix": sharing("mistral", sliding_window=4),
        "a head in chunks, with a bias": sharing("phi").but(run=in_small_chunks),
        "an auxiliary loss": sharing("mixtral", **mixture),
        "left padding": sharing("gpt2", left_padded),
        "left padding, with positions": sharing("gpt2", with_positions),
        "packed": sharing(collator=packed),
        "no padding": sharing("qwen2", without_padding, use_sliding_window=True, sliding_window=4, max_window_layers=1),
        "token types": sharing("gpt2", with_token_types),
        "noise": sharing(args={"neftune_noise_alpha": 5.0}),
    }
    shares = {name: share for name, (share,) in computed_shares(scripts, [{}], tmp_path, 1).items()}
    num_pads_scored = 5  # the last one before a row predicts its first token
    assert list(shares.values()) == pytest.approx(
        [
            *[DISTINCT] * 5,
            (93 - 16 - 12 + num_pads_scored) / 114,  # only rows of one length have their tokens at equal positions
            DISTINCT + num_pads_scored / 114,
            DISTINCT * 114 / 93,
            (10 + 4 + 10) / 60,
            REAL,
            REAL,
        ]
    )


@pytest.mark.parametrize(
    ("layouts", "ranks"),
    [
        pytest.param([STAGE3, SP2, PP2, CP2], 2, id="each"),
        pytest.param(
            [
                TP2 | {"recompute": "selective"},
                {"offload": "activations,optimizer"},
                PP2 | {"pipeline_schedule_mode": "ZBH1"},
            ],
            2,
            id="memory",
        ),
        pytest.param([SP2 | CP2, PP2 | CP2, PP2 | SP2, STAGE3 | TP2], 4, id="mixed"),
    ],
)
@pytest.mark.wide(but=["each"])
def test_every_layout_shares(layouts, ranks, tmp_path):
    shares = computed_shares({"window": sharing("mistral", sliding_window=4)}, layouts, tmp_path, ranks)
    assert shares["window"] == pytest.approx([DISTINCT] * len(layouts))


@pytest.mark.wide
def test_adapters_mixtures_and_recomputation_share_on_split_models(tmp_path):
    scripts = {
        "LoRA": sharing(lora={"target_modules": "all-linear"}),
        "recomputed": sharing(args={"activation_checkpointing": True}),
        "auxiliary loss": sharing("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5),
    }
    layouts = [STAGE3, SP2, PP2, CP2]
    assert computed_shares(scripts, layouts, tmp_path, 2) == dict.fromkeys(scripts, pytest.approx([DISTINCT] * 4))
    experts = {"experts": scripts["auxiliary loss"]}
    assert computed_shares(experts, [{"expert_parallel_degree": 2}], tmp_path, 2)["experts"] == pytest.approx(
        [DISTINCT]
    )


@pytest.mark.wide
def test_compiled_layers_share(tmp_path):
    class CompiledOnLayouts(Script):
        def trainer(self, layout, folder):
            compiling = {} if layout is None else {"torch_compile_backend": "aot_eager"}
            return Script.trainer(self.but(args=self.args | compiling), layout, folder)

    shares = computed_shares({"compiled": CompiledOnLayouts(**vars(sharing()))}, [SP2], tmp_path, 2)
    assert shares["compiled"] == pytest.approx([DISTINCT])


class ReadsEveryPosition:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + outputs.logits.square().mean()


def shift_each_row(_, __, embeddings):
    return embeddings + 0.1 * torch.arange(len(embeddings), device=embeddings.device)[:, None, None]


class HooksDuringTheLoss:
    def compute_loss(self, model, *args, **kwargs):
        with model.get_input_embeddings().register_forward_hook(shift_each_row):
            return super().compute_loss(model, *args, **kwargs)


class PatchesDuringTheLoss:
    def compute_loss(self, model, *args, **kwargs):
        embedding = model.get_input_embeddings()
        embed = embedding.forward
        with mock.patch.object(embedding, "forward", lambda ids: shift_each_row(None, None, embed(ids))):
            return super().compute_loss(model, *args, **kwargs)


class PassesEmbeddings:
    def compute_loss(self, model, inputs, **kwargs):
        embeddings = shift_each_row(None, None, model.get_input_embeddings()(inputs.pop("input_ids")))
        return super().compute_loss(model, inputs | {"inputs_embeds": embeddings}, **kwargs)


def with_hooked_embeddings():
    model = tiny_model(num_hidden_layers=2)
    model.get_input_embeddings().register_forward_hook(shift_each_row)
    return model


def test_a_users_code_has_to_ask_and_gets_nothing_that_it_could_tell(tmp_path):
    reading = {"reads padding": sharing().but(mixin=ReadsEveryPosition)}
    assert computed_shares(reading, [{}, SHARE], tmp_path, 1)["reads padding"] == pytest.approx(
        [1, DISTINCT + 1 - REAL]
    )
    scripts = {
        "a hook": sharing().but(model=with_hooked_embeddings),
        "a hook during the loss": sharing().but(mixin=HooksDuringTheLoss),
        "a patch during the loss": sharing().but(mixin=PatchesDuringTheLoss),
        "embeddings": sharing().but(mixin=PassesEmbeddings),
    }
    shares = computed_shares(scripts, [{"skip_padding": True}], tmp_path, 1)
    assert shares == dict.fromkeys(scripts, pytest.approx([REAL]))


class ScoresAnEarlierCall:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        first = model(**{name: each.roll(2, 0) for name, each in inputs.items()})
        second = model(**inputs)
        labels = inputs["labels"].roll(2, 0).clamp(max=5)
        return second.loss + model.loss_function(first.logits, labels, VOCABULARY)


def keeping_logits(kept):
    def collator(rows):
        batch = without_padding(rows)
        columns = slice(-kept, None) if isinstance(kept, int) else kept
        return batch | {"logits_to_keep": kept, "shift_labels": batch["labels"].clamp(max=5)[:, columns].contiguous()}

    return collator


def test_the_head_merges_labels_only_for_the_whole_rows_of_the_running_call(tmp_path):
    scripts = {
        "an earlier call": sharing().but(mixin=ScoresAnEarlierCall),
        "the last columns": sharing(collator=keeping_logits(4)),
        "columns in another order": sharing(collator=keeping_logits(torch.arange(10).flip(0))),
    }
    shares = computed_shares(scripts, [{"skip_padding": True}], tmp_path, 1)
    assert all(share < 0.5 for (share,) in shares.values())


@pytest.mark.wide
def test_a_users_loss_that_asks_shares_on_every_layout(tmp_path):
    layouts = [each | SHARE for each in (STAGE3, SP2, PP2, CP2)]
    shares = computed_shares({"own": sharing().but(mixin=ReadsEveryPosition)}, layouts, tmp_path, 2)
    assert shares["own"] == pytest.approx([DISTINCT + 1 - REAL] * 4)


def test_the_logs_count_each_real_token_of_the_replicas_once(tmp_path):
    def logged(layout):
        trainer = sharing(args={"max_steps": 1}).trainer(layout, tmp_path)
        with mock.patch.object(token_counts, "time", mock.Mock(perf_counter=itertools.count(step=2).__next__)):
            trainer.train()
        return trainer.state.log_history[0]["tokens/real_per_second"]

    assert run_ranks(2, lambda: [logged(each) for each in ({}, TP2, PP2)]) == [[2 * 93 / 2] * 3] * 2


def test_what_cannot_be_shared_is_refused_or_named_in_the_table(tmp_path):
    assert_refused(sharing(dropout=0.1), SHARE, "share_prefixes=True cannot", "dropout", ranks=1)
    assert_refused(sharing(args={"neftune_noise_alpha": 5.0}), SHARE, "NEFTune", ranks=1)
    assert_refused(sharing(attn_implementation="eager"), SHARE, "share_prefixes=True cannot", "sdpa", ranks=1)
    jittering = tiny_model("mixtral", num_local_experts=2, router_jitter_noise=1e-6)
    assert "random numbers" in try_token_map(ModelStructure.of(jittering), CPU).prefixes

    def tables():
        trainers = [each.trainer({}, tmp_path) for each in (sharing(), sharing("gpt2", dropout=0.1))]
        return [describe(each._get_parallel(), each.args) for each in trainers]

    ((plain, dropping),) = run_ranks(1, tables)
    assert "prefixes" not in plain and "padding" not in dropping
    assert "prefixes      computed for each row, as dropout" in dropping


def test_evaluation_leaves_tokens_out_unless_it_returns_predictions(tmp_path):
    def evaluate(layout):
        trainer = sharing(args={"per_device_eval_batch_size": 6}).trainer(layout, tmp_path)
        with mock.patch.object(attention, "attend_to_runs", wraps=attention.attend_to_runs) as attend:
            results = trainer.evaluate(traps(1))["eval_loss"], trainer.predict(traps(1)).predictions
        return results, [len(call.args[0]) for call in attend.call_args_list]

    (((want, _), (got, num_tokens)),) = run_ranks(1, lambda: (evaluate(None), evaluate({})))
    assert_alike(got, want)
    assert num_tokens == [round(DISTINCT * 114)] * 2  # the layers of the evaluation


def flash_on_a_cpu(query, key, value, mask, sliding_window=None, cu_seq_lens_q=None, cu_seq_lens_k=None, **settings):
    """As transformers calls flash-attn: padding gives zeros, and the last query lines up with the last key."""
    if cu_seq_lens_q is None:
        is_real = torch.ones(query.shape[:2], dtype=torch.bool) if mask is None else mask
        cu_seq_lens_q = cu_seq_lens_k = F.pad(is_real.sum(1).cumsum(0), (1, 0))
        is_query = is_key = is_real
    else:
        is_query, is_key = (torch.ones(each.shape[:2], dtype=torch.bool) for each in (query, key))
    queries = query[is_query].split(cu_seq_lens_q.diff().tolist())
    keys, values = (each[is_key].split(cu_seq_lens_k.diff().tolist()) for each in (key, value))
    outputs = []
    for run in zip(queries, keys, values, strict=True):
        behind = torch.arange(-len(run[0]), 0)[:, None] - torch.arange(-len(run[1]), 0)
        is_seen = (behind >= 0) & (behind < (sliding_window or len(run[1])))
        inputs = (each.transpose(0, 1) for each in run)
        outputs.append(F.scaled_dot_product_attention(*inputs, is_seen, enable_gqa=True).transpose(0, 1))
    assert settings["attn_implementation"] == "flash_attention_2"
    return torch.zeros_like(query).index_put((is_query,), torch.cat(outputs))


def test_flash_attention_gets_the_distinct_tokens(tmp_path):
    def with_flash():
        transformers.integrations.flash_attention._flash_attention_forward = flash_on_a_cpu
        model = tiny_model("mistral", num_hidden_layers=2, sliding_window=4)
        model.config._attn_implementation_internal = "flash_attention_2"
        return model

    def scoring_pads(rows):
        batch = collate(rows)
        return batch | {"labels": batch["input_ids"]}

    def with_a_hole(rows):
        batch = collate(rows)
        batch["attention_mask"][0, 1] = 0
        return batch

    script = sharing(args={"use_cpu": True}).but(model=with_flash)
    scripts = {
        each.__name__: script.but(extras={"data_collator": each}) for each in (collate, scoring_pads, with_a_hole)
    }
    shares = computed_shares(scripts, [{}], tmp_path, 1)
    assert [share for (share,) in shares.values()] == pytest.approx([DISTINCT, DISTINCT + 1 - REAL, 1])
