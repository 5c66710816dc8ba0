"""The cost model, the search and `plan`. Nothing here is timed."""

import dataclasses
import functools
import json
import random
import shlex

import pytest
import torch
import transformers
from parity import PP2, SP2, STAGE1, STAGE3, TP2, Script, on_ranks, tiny_model

from strategies.costs import JobCosts, Link, Work
from strategies.mesh.layout import Layout
from strategies.parameters.placements import local_part
from strategies.pipeline.schedule.simulator import simulate
from strategies.registry import lookup
from trainer_ext import Job, cli, load_lazily, plan, register
from trainer_ext.config.options import ParallelOptions
from trainer_ext.planner.choice import Choice
from trainer_ext.planner.devices import DEVICES, GIB
from trainer_ext.planner.memory import held_weights
from trainer_ext.planner.profile import Profile
from trainer_ext.planner.search import Search
from trainer_ext.planner.timing import StepTimer
from trainer_ext.planner.usage import Setting

LLAMA_1B = transformers.LlamaConfig(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=16,
    num_attention_heads=16,
    num_key_value_heads=2,
    vocab_size=32000,
)
SMALL_RUN = {"world_size": 2, "seq_len": 2048, "global_batch": 16}


@functools.cache
def profile_1b():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(LLAMA_1B)
    return Profile(model, Setting(2048, True, torch.bfloat16))


def test_a_device_and_its_links_price_work():
    gpu = dataclasses.replace(DEVICES["h100"], inside=Link(400, 0), between=Link(10, 1), ranks_per_node=4)
    assert gpu.inside.seconds("all_gather", 1600, 4) == 3
    assert gpu.inside.seconds("all_reduce", 1600, 4) == 6
    assert gpu.link(stride=2, size=2) == gpu.inside
    assert [gpu.link(stride, 8).bytes_per_second for stride in (1, 2, 4, 8)] == [40, 20, 10, 10]
    assert Link(1, 0, overlap=0.5).exposed(4, beside=1) == 3
    assert Link(1, 0, overlap=0.5).exposed(4, beside=9) == 2
    work = Work(gpu.flops, gpu.bytes_per_second, 1 / gpu.operation_seconds)
    assert gpu.seconds(work) == pytest.approx(2)
    assert dataclasses.replace(gpu, is_gpu=False).seconds(work) == pytest.approx(3)


def test_the_simulator_takes_each_chunks_costs_and_transfers():
    times = simulate(lookup("schedule", "1F1B")(2, 1, 1), [JobCosts(1, 2, 3, 10), JobCosts(4, 5, 6, 20)])
    assert times == [[(0, 1), (46, 51)], [(11, 15), (15, 26)]]


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3"])
def test_a_traced_layer_saves_what_a_real_one_does(family):
    def saved_bytes(num_layers):
        model, storages = tiny_model(family, num_hidden_layers=num_layers).train(), {}
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(input_ids=torch.full((3, 24), 5), use_cache=False)
        return sum(storage.nbytes() for pointer, storage in storages.items() if pointer not in weights)

    model = Profile(tiny_model(family), Setting(24, is_gpu=False)).uncut(Choice(Layout(), 3, 1))
    ((layer, count),) = model.layers
    assert count == 4
    assert layer.saved == pytest.approx(saved_bytes(3) - saved_bytes(2))


def test_a_traced_layer_multiplies_and_sends_what_the_split_does():
    tokens, width, weights = 2 * 2048, 2048, 2048 * (2 * 2048 + 2 * 256 + 3 * 5632)
    for splits_tokens, kinds in ((False, {"all_reduce": 4}), (True, {"all_gather": 6, "reduce_scatter": 4})):
        ((layer, _),) = profile_1b().uncut(Choice(Layout(tensor=2), 2, 1, None, splits_tokens)).layers
        assert layer.backward_weight.flops == pytest.approx(2 * tokens * weights / 2)
        assert layer.forward.flops == pytest.approx((2 * tokens * weights + 2 * tokens * 2048 * width) / 2)
        assert sorted(each.kind for each in layer.transfers) == [kind for kind, n in kinds.items() for _ in range(n)]
        assert {round(each.num_bytes) for each in layer.transfers} == {2 * tokens * width}


WHOLE_LAYERS = PP2 | {"recompute": "selective"}  # without it, the trainer may move a cut into a layer


@pytest.mark.parametrize(
    "layout", [STAGE3, SP2, WHOLE_LAYERS | {"virtual_pp_degree": 2, "pipeline_schedule_mode": "ZBV"}, WHOLE_LAYERS]
)
def test_predicted_weights_and_cut_are_the_trainers(layout):
    build = functools.partial(tiny_model, vocab_size=600, num_hidden_layers=6, tie_word_embeddings=True)

    def holdings(trainer):
        parallel = trainer.accelerator.get_parallel()
        held = filter(parallel.placements.is_held, parallel.placements.parameters)
        return sum(local_part(each.tensor).nbytes for each in held), [
            len(layers) for layers in (parallel.plan.pipeline.cut() if parallel.plan.pipeline else ())
        ]

    options = ParallelOptions(**layout)
    choice = Choice.of(options, options.resolve(2), 2, 4, recomputes=False)
    chunks = Profile(build(), Setting(8, is_gpu=False)).chunks_of(choice)
    for rank, (num_bytes, cut) in enumerate(on_ranks(Script(build), layout, holdings)):
        own = choice.summary.chunks_of[choice.layout.coordinates(rank)["pipeline"]]
        assert held_weights(tuple(chunks[index] for index in own)).total / choice.layout.sharding == num_bytes
        assert [sum(count for _, count in chunk.layers) for chunk in chunks] == (cut or [6])


@pytest.mark.parametrize("layout", [STAGE3, pytest.param(TP2, marks=pytest.mark.wide)], ids=["stage3", "tp2"])
def test_predicted_experts_are_the_trainers(layout):
    build, layout = (
        functools.partial(tiny_model, "mixtral", vocab_size=68, intermediate_size=48),
        layout | {"expert_parallel_degree": 2},
    )

    def held(trainer):
        sizes = {name: local_part(each).nbytes for name, each in trainer.model.named_parameters()}
        return sum(sizes.values()), sum(size for name, size in sizes.items() if ".experts." in name)

    options = ParallelOptions(**layout)
    choice = Choice.of(options, options.resolve(4), 2, 4, recomputes=False)
    model = Profile(build(), Setting(8, is_gpu=False)).uncut(choice)
    experts = model.experts.in_layers.total / choice.of_experts.num_shards
    total = held_weights((model,)).total / choice.num_shards + experts
    assert on_ranks(Script(build), layout, held, ranks=4) == [(total, experts)] * 4
    assert model.layers[0][0].dispatches == (2 * 8 * 2 * 32 * 4 / choice.layout.tensor,) * 2


def test_experts_that_sum_in_chunks_are_priced_by_the_row():
    sizes = {"num_hidden_layers": 1, "hidden_size": 2048, "num_experts": 8, "num_experts_per_tok": 8}
    with torch.device("meta"):
        profile = Profile(transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes)), Setting(4096, True))
    ((layer, _),) = profile.uncut(Choice(Layout(), 1, 1)).layers
    assert layer.scratch < 10 * (4096 * 8 * 2048 * 4)  # a few copies of the routed rows


def test_each_saving_lowers_the_predicted_memory():
    def memory(layout, count=8, **settings):
        return Search(profile_1b(), DEVICES["h100"], 4, 32).estimate(Choice(layout, 1, count, **settings)).memory

    stages = [memory(Layout(data=4)), *(memory(Layout(sharding=4), sharding=f"stage{n}") for n in (1, 2, 3))]
    assert [each.total for each in stages] == sorted({each.total for each in stages}, reverse=True)
    num_parameters = profile_1b().model.num_parameters()
    num_cast = sum(each.numel() for each in profile_1b().stack.parameters() if each.ndim == 2)
    assert stages[0][:3] == (4 * num_parameters + 2 * num_cast, 4 * num_parameters, 8 * num_parameters)
    assert stages[1].optimizer == 2 * num_parameters
    assert memory(Layout(data=4), recomputes=True).activations < stages[0].activations / 3
    assert memory(Layout(2, tensor=2), splits_tokens=True).activations < memory(Layout(2, tensor=2)).activations
    pipeline = functools.partial(memory, Layout(pipeline=4))
    assert pipeline(count=400).activations == pipeline(count=40).activations
    assert pipeline(count=400, schedule="GPipe").activations > 9 * pipeline(count=40, schedule="GPipe").activations


@pytest.mark.parametrize("seed", range(6))
def test_the_search_finds_what_trying_everything_finds(seed):
    draw = random.Random(seed)
    device = dataclasses.replace(
        DEVICES["a100-40g"],
        memory_bytes=draw.choice([6, 10, 40]) * GIB,
        ranks_per_node=2,
        between=Link(10 ** draw.uniform(8.5, 10.5), 1e-5),
    )
    search = Search(profile_1b(), device, draw.choice([4, 6, 8]), 24, {"per_device_train_batch_size": 1 + seed % 2})
    fastest = {}
    for choice, memory, timing in (search.estimate(each) for b in search.branches() for each in search.leaves(b)):
        if memory.total <= search.memory_limit:
            family = choice.layout.tensor, choice.layout.pipeline, choice.sharding
            fastest[family] = min(fastest.get(family, timing.seconds), timing.seconds)
    best = search.best(3)
    assert best
    assert [each.timing.seconds for each in best] == sorted(fastest.values())[:3]
    for choice, _, _ in best:
        options = ParallelOptions.of(type("Arguments", (), choice.arguments))
        assert options.resolve(search.world_size, choice.num_micro_batches) == choice.layout
        assert choice.num_rows * choice.num_micro_batches * choice.layout.num_replicas == 24


@pytest.mark.parametrize(("name", "num_chunks"), [("1F1B", 1), ("GPipe", 1), ("ZBH1", 1), ("VPP", 2), ("ZBV", 2)])
def test_a_shortened_step_predicts_the_whole_one(name, num_chunks):
    profile, choice = profile_1b(), Choice(Layout(pipeline=4), 1, 64, num_chunks=num_chunks, schedule=name)
    clock, chunks = StepTimer(choice, DEVICES["h100"], profile.setting, True), profile.chunks_of(choice)
    whole = type(choice.summary)(lookup("schedule", name)(4, 64, num_chunks), 64)
    assert choice.summary.num_micro_batches < 64
    assert clock.timing(chunks, choice.summary).seconds == pytest.approx(clock.timing(chunks, whole).seconds, rel=0.05)


def test_a_slow_network_moves_the_choice_from_replicas_to_a_pipeline():
    fast, slow = (plan(LLAMA_1B, **SMALL_RUN, ranks_per_node=1, network_gbps=rate)[0] for rate in (3200, 10))
    assert (fast.arguments["pipeline_parallel_degree"], slow.arguments["pipeline_parallel_degree"]) == (1, 2)
    assert fast.idle_share == pytest.approx(0, abs=1e-9)
    assert slow.idle_share > 0


def test_lora_and_frozen_weights_have_no_gradients_or_optimizer_state():
    settings = SMALL_RUN | {"world_size": 1, "per_device_train_batch_size": 1, "activation_checkpointing": False}
    full, lora, frozen = (plan(LLAMA_1B, **settings, **each)[0] for each in ({}, {"lora_rank": 8}, {"freeze": ["mlp"]}))
    adapters = 16 * 8 * (2 * 4096 + 2 * (2048 + 256) + 3 * (2048 + 5632))
    assert lora.memory_parts_gb["optimizer"] * GIB == pytest.approx(8 * adapters)
    spared = full.memory_parts_gb["optimizer"] - frozen.memory_parts_gb["optimizer"]
    assert spared * GIB == pytest.approx(8 * 16 * 3 * 2048 * 5632)
    assert frozen.step_seconds < full.step_seconds


def test_an_unsound_schedule_is_passed_over():
    settings = {"world_size": 2, "seq_len": 128, "global_batch": 2, "pipeline_parallel_degree": 2, "top": 1}
    (before,) = plan(LLAMA_1B, **settings)
    crossed = [[("forward", 0), ("backward", 0), ("forward", 1), ("backward", 1)]]
    crossed.append([("forward", 0), ("forward", 1), ("backward", 0), ("backward", 1)])
    register("schedule", "stuck")(lambda *_: [[Job(*job, rank) for job in jobs] for rank, jobs in enumerate(crossed)])
    register("schedule", "idle")(lambda *_: [[Job("forward", 0, rank), Job("backward", 0, rank)] for rank in range(2)])
    assert plan(LLAMA_1B, **settings)[0].arguments == before.arguments


def test_when_nothing_fits_it_says_by_how_much_and_what_would():
    settings = SMALL_RUN | {"memory_gb": 4, "ranks_per_node": 2}
    message = r"(?s)GiB more than the 3.6 usable.*smallest world that fits has \d+"
    with pytest.raises(ValueError, match=message) as raised:
        plan(LLAMA_1B, **settings)
    size = int(str(raised.value).split()[-2])
    assert plan(LLAMA_1B, **settings | {"world_size": size})[0].memory_gb <= 3.6
    with pytest.raises(ValueError, match=r"Nothing fits|No layout"):
        plan(LLAMA_1B, **settings | {"world_size": size - 2})


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_loaded_model_is_traced_and_left_alone(tmp_path, family):
    tiny_model(family, intermediate_size=48).save_pretrained(tmp_path)
    model = load_lazily(tmp_path)
    before = [(type(weight), id(weight)) for weight in model.parameters()]
    (best,) = plan(model, world_size=2, seq_len=64, global_batch=64, per_device_train_batch_size=16, top=1)
    assert best.memory_parts_gb["activations"] > 0
    assert [(type(weight), id(weight)) for weight in model.parameters()] == before
    assert not model.training


def test_it_leaves_out_what_a_model_cannot_do():
    config = tiny_model(num_attention_heads=1, num_key_value_heads=1).config
    plans = plan(config, world_size=2, seq_len=16, global_batch=4, top=20)
    assert {each.arguments["tensor_parallel_degree"] for each in plans} == {1}
    assert {each.arguments["pipeline_parallel_degree"] for each in plans} == {1, 2}
    assert "too few" in repr(plans)
    with pytest.raises(ValueError, match="tensor_parallel_degree=2 cannot be planned"):
        plan(config, world_size=2, seq_len=16, global_batch=4, **TP2)

    plans = plan(transformers.ViTConfig(architectures=["ViTForImageClassification"]), **SMALL_RUN, top=20)
    assert {each.arguments["sharding"] for each in plans} == {None, "stage1", "stage2", "stage3"}
    assert len(plans) == 4
    assert "Only data parallelism and sharding" in plans._repr_html_()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 0}, "seq_len=0 must be a whole number above 0"),
        ({"memory_gb": -1.0}, "memory_gb=-1.0 must be a number above 0"),
        ({"device": "h1000"}, "Known: a100-40g"),
        ({"freeze": ["mpl"]}, "No parameter's name has 'mpl'"),
        ({"tensor_parallel_degree": 3}, "need a multiple of 3 processes"),
        ({"learning_rate": 1}, "cannot be given learning_rate"),
        ({"global_batch": 3, **STAGE1}, "No layout of 2 ranks suits this model with a global batch of 3"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        plan(LLAMA_1B, **SMALL_RUN | settings)


@pytest.mark.wide
def test_the_command_plans_llama_3_70b_for_1024_ranks(tmp_path, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    cli.main(["plan", str(tmp_path), "--world-size=1024", "--seq-len=8192", "--global-batch=1024", "--json"])
    entries = json.loads(capsys.readouterr().out)
    times = [entry["step_seconds"] for entry in entries]
    assert len(times) == 5
    assert times == sorted(times)
    assert times[0] > 6 * 69.5e9 * 8192 / DEVICES["h100"].half_flops  # no rank beats its own matrix products
    for entry in entries:
        assert 16 * 70.5e9 / 1024 / GIB < entry["memory_gb"] <= 72
        arguments = type("Arguments", (), entry["arguments"])
        layout = ParallelOptions.of(arguments).resolve(1024)
        assert (
            layout.num_replicas * arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps == 1024
        )


def test_the_printed_flags_are_a_recipes(tmp_path, capsys):
    from recipes.common.settings import Settings, _Parser
    from trainer_ext import AutoParallelArguments

    LLAMA_1B.save_pretrained(tmp_path)
    cli.main(["plan", str(tmp_path), "--world-size=2", "--seq-len=2048", "--global-batch=16", "--sequence_parallel"])
    flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    values = _Parser(Settings, AutoParallelArguments).values_of_flags(flags)
    assert values.items() >= (SP2 | {"sharding": "none", "bf16": True}).items()
    assert values["per_device_train_batch_size"] * values["gradient_accumulation_steps"] == 16
