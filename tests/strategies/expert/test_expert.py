"""Expert parallelism against one process."""

import contextlib
import functools

import pytest
import torch
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE2,
    STAGE3,
    TP2,
    Script,
    WithNativeCollectives,
    assert_matches_reference,
    assert_refused,
    assert_same_updates,
    on_ranks,
    text_rows,
    tiny_model,
)
from ranks import run_ranks
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from strategies.expert.dispatch import ExpertsUnit
from strategies.mesh.collectives import GlooGroup
from strategies.ops.weight_gradients import WeightGradients
from strategies.parameters.placements import local_part
from trainer_ext import load_lazily

pytestmark = pytest.mark.parity
EP2, EP4 = ({"expert_parallel_degree": degree} for degree in (2, 4))
AUXILIARY = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
LORA = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
wide = pytest.mark.wide


def mixtral(num_experts=5, **config):
    return tiny_model("mixtral", **{"num_local_experts": num_experts, "num_hidden_layers": 2} | config)


def gpt_oss(num_experts=3, **config):
    """Its experts have biases, and their matrices are transposed."""
    model = tiny_model("gpt_oss", num_local_experts=num_experts, num_experts_per_tok=2, num_hidden_layers=2, **config)
    with torch.no_grad():
        for bias in (each for name, each in model.named_parameters() if name.endswith("proj_bias")):
            bias.normal_(std=0.1)
    return model


def with_shared_expert(**config):
    sizes = {"num_experts": 6, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    return tiny_model("qwen2_moe", moe_intermediate_size=16, shared_expert_intermediate_size=24, **sizes | config)


def llama4(**config):
    """Its experts get every token, as a row of zeros where it chose another."""
    sizes = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size_mlp": 40, "num_hidden_layers": 2}
    return tiny_model("llama4_text", **sizes | config)


def script(build=mixtral, args=None, **config):
    return Script(functools.partial(build, **config), args=args or {})


def test_uneven_experts_and_the_auxiliary_loss_on_replicas():
    assert_matches_reference(script(**AUXILIARY), EP2, EP2 | STAGE2)


def test_experts_that_are_not_told_their_routes():
    assert_matches_reference(script(llama4), EP2, EP2 | SP2)


def test_the_backends_own_all_to_all():
    assert_matches_reference(WithNativeCollectives(gpt_oss), EP2)


def test_experts_that_are_copied_sharded_or_on_tensor_ranks():
    clipped = script(with_shared_expert, ADAMW | {"max_grad_norm": 0.5})
    assert_matches_reference(clipped, EP2, EP2 | STAGE3, EP4 | TP2 | STAGE1, ranks=4)


def test_a_rank_without_tokens_still_decays_its_experts():
    def one_favourite():
        model = mixtral(2, num_experts_per_tok=1)
        for layer in model.model.layers:
            layer.mlp.gate.weight.requires_grad_(False).zero_()
        return model

    assert_matches_reference(Script(one_favourite, args=ADAMW), EP2, EP2 | STAGE3)


@pytest.mark.parametrize("build", [gpt_oss, *(pytest.param(each, marks=wide) for each in (mixtral, llama4))])
def test_lora_on_the_experts(build):
    """With three experts, a rank has one alone in every other layer."""
    assert_matches_reference(script(build, lora=LORA), EP2, EP2 | STAGE3)


def test_a_rank_holds_its_share_of_the_experts_and_their_state():
    def held(trainer):
        trainer.train()
        experts = [each for name, each in trainer.model.named_parameters() if ".experts." in name]
        moments = (trainer.optimizer.state[each]["exp_avg"] for each in experts)
        return [sum(local_part(each).numel() for each in tensors) for tensors in (experts, moments)]

    total = sum(each.numel() for name, each in mixtral().named_parameters() if ".experts." in name)
    assert on_ranks(script(args=ADAMW | {"max_steps": 1}), EP2, held) == [[total / 2] * 2] * 2


def test_a_gradient_that_only_one_ranks_tokens_need():
    """As where a batch with images trains a projector below frozen layers."""

    def build():
        model = mixtral().requires_grad_(False)
        model.lm_head.requires_grad_(True)
        model.model.shift = torch.nn.Parameter(torch.zeros(32))

        def shift_some(_, args, output):
            return output + model.model.shift if args[0][0, 0] % 2 else output

        model.model.embed_tokens.register_forward_hook(shift_some)
        return model

    assert_matches_reference(Script(build), EP2)


@pytest.mark.parametrize("saved_on, resumed_on", [(EP2 | STAGE3, EP4), pytest.param(STAGE3, EP2 | PP2, marks=wide)])
def test_a_checkpoint_resumes_on_another_degree(tmp_path, saved_on, resumed_on):
    saving = script(args=ADAMW | {"max_steps": 3, "save_strategy": "steps", "save_steps": 2})
    checkpoint = str(tmp_path / "saved" / "checkpoint-2")
    resuming = saving.but(model=functools.partial(mixtral, seed=1), run=lambda each: each.train(checkpoint).global_step)
    run_ranks(1, saving.outcome, None, tmp_path / "twin")
    run_ranks(4, lambda: [saving.outcome(saved_on, tmp_path / "saved"), resuming.outcome(resumed_on, tmp_path / "on")])
    assert_same_updates(tmp_path / "on", tmp_path / "twin", 1e-3)


def test_a_rank_reads_only_its_own_experts(tmp_path):
    def keys_read():
        from trainer_ext.weights import pretrained

        keys, box_reader = set(), pretrained.box_reader

        @contextlib.contextmanager
        def noting():
            with box_reader() as read:
                yield lambda path, key, *args: (keys.add(key), read(path, key, *args))

        pretrained.box_reader = noting
        trainer = Script(lambda: load_lazily(tmp_path / "model")).trainer(EP2, tmp_path)
        numbers = {int(key.partition(".experts.")[2][0]) for key in keys if ".experts." in key}
        return numbers, trainer.model.model.layers[1].mlp.experts.gate_up_proj.detach()

    (model := mixtral(4)).save_pretrained(tmp_path / "model")
    numbers, weights = zip(*run_ranks(2, keys_read), strict=True)
    assert numbers == ({0, 1}, {2, 3})
    assert torch.equal(torch.cat(weights), model.model.layers[1].mlp.experts.gate_up_proj)


class NormalizingExperts(MixtralExperts):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        return super().forward(hidden_states, top_k_index, top_k_weights).tanh()


def normalizing():
    model = mixtral()
    for layer in model.model.layers:
        layer.mlp.experts.__class__ = NormalizingExperts
    return model


@pytest.mark.parametrize(
    ("build", "phrase"),
    [
        (tiny_model, "LlamaForCausalLM has none"),
        (functools.partial(mixtral, 1, num_experts_per_tok=1), "needs an expert for each rank"),
        (normalizing, "was not the weighted sum"),
    ],
)
def test_refusals(build, phrase):
    assert_refused(Script(build), EP2, phrase, 'sharding="stage3"')


def test_ranks_that_reach_different_layers_are_refused():
    def build():
        model = mixtral()
        if torch.distributed.get_rank():
            model.model.layers[0].mlp.forward = lambda hidden: hidden
        return model

    assert_refused(Script(build), EP2, "have reached different layers")


def hooked(hook):
    model = mixtral()
    model.model.layers[0].mlp.experts.down_proj.register_hook(hook)
    return model


@wide
def test_gradient_hooks_on_experts_see_whole_stacks():
    mask = torch.arange(5.0).view(5, 1, 1) % 2
    assert_matches_reference(script(hooked, hook=lambda grad: grad * mask), EP2, EP2 | STAGE3, EP2 | CP2, ranks=4)
    assert_refused(script(hooked, hook=lambda grad: grad.clamp(-0.01, 0.01)), EP2, "is not linear")


def schedule(name, num_chunks=1):
    return PP2 | {"pipeline_schedule_mode": name, "virtual_pp_degree": num_chunks}


CHECKPOINTING = {"activation_checkpointing": True}
REENTRANT = CHECKPOINTING | {"activation_checkpointing_kwargs": {"use_reentrant": True}}
SELECTIVE = {"recompute": "selective"}
ON_FOUR_RANKS = {
    "stages": [STAGE1, STAGE2, STAGE3 | {"sharding_parallel_degree": 2}, EP4 | STAGE3],
    "tensor": [TP2, TP2 | STAGE3, {"tensor_parallel_degree": 4}, {"tensor_parallel_degree": 4} | EP4],
    "sequence": [SP2, SP2 | EP4 | STAGE3, SP2 | CP2 | EP4, SP2 | CHECKPOINTING, SP2 | SELECTIVE],
    "context": [CP2, CP2 | EP4, CP2 | STAGE3, CP2 | TP2, CP2 | TP2 | EP4 | STAGE2],
    "schedules": [schedule(name) for name in ("1F1B", "FThenB", "Eager1F1B", "ZBH1")],
    "chunks": [schedule(name, 2) for name in ("VPP", "ZBVPP", "ZBV")],
    "pipelines with others": [PP2 | TP2, PP2 | CP2, schedule("ZBV", 2) | STAGE3, PP2 | STAGE1],
    "recomputation": [CHECKPOINTING, CHECKPOINTING | STAGE3, REENTRANT | STAGE3, REENTRANT | PP2, CHECKPOINTING | TP2],
    "selective": [SELECTIVE, SELECTIVE | STAGE3, SELECTIVE | TP2],
    "offload": [{"offload": "optimizer,activations"}, {"offload": "parameters"}, {"offload": "parameters"} | STAGE3],
    "others": [{"skip_padding": False}, {"hybrid_parallel_topo_order": "sharding_first"} | PP2 | STAGE2],
}


@wide
@pytest.mark.parametrize("name", ON_FOUR_RANKS)
def test_with_every_other_setting(name):
    layouts = [EP2 | layout for layout in ON_FOUR_RANKS[name]]
    assert_matches_reference(script(num_hidden_layers=4), *layouts, ranks=4)


@wide
@pytest.mark.parametrize(
    "layout", [STAGE3, STAGE1, SP2, PP2, CHECKPOINTING | STAGE3, {"offload": "parameters"}], ids=str
)
def test_lora_with_other_settings(layout):
    assert_matches_reference(script(lora=LORA), EP2 | layout, ranks=4)


@wide
def test_three_ranks():
    assert_matches_reference(script().but(micro_batches=6), {"expert_parallel_degree": 3}, ranks=3)


@wide
def test_sharded_experts_under_a_schedule_that_defers_gradients():
    assert_matches_reference(script(num_hidden_layers=4), EP2 | schedule("ZBV", 2) | STAGE3, ranks=8)


@wide
@pytest.mark.parametrize("optim", ["adafactor", "adamw_torch"])
def test_optimizers(optim):
    settings = ADAMW | {"optim": optim} if optim == "adamw_torch" else {"optim": optim, "learning_rate": 0.01}
    assert_matches_reference(script(args=settings), EP2, EP2 | STAGE3, EP2 | TP2, ranks=4, tolerance=1e-3)


@wide
def test_compiled_layers():
    compiled = {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    assert_matches_reference(script(), EP2 | compiled, EP2 | TP2 | compiled)


@wide
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_experts_compute_in_the_dtype_of_one_process(implementation):
    def dtypes(trainer):
        seen = set()
        trainer.model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *args: seen.add(args[-1].dtype))
        trainer.train()
        return seen

    autocast = script(args={"bf16": True}, experts_implementation=implementation, intermediate_size=48)
    want = {torch.bfloat16 if implementation == "eager" else torch.float32}
    assert on_ranks(autocast, None, dtypes, ranks=1) == [want]
    assert on_ranks(autocast, EP2 | STAGE3, dtypes, ranks=4) == [want] * 4


@wide
def test_evaluation_where_a_replica_has_no_rows_left():
    def run(trainer):
        trainer.train()
        output = trainer.predict(text_rows(5, lengths=(7, 8)))
        return output.predictions, output.metrics["test_loss"]

    assert_matches_reference(script().but(run=run), EP2, EP4, EP2 | STAGE3, EP2 | PP2, EP4 | TP2, ranks=4)


@pytest.mark.parametrize("build", [mixtral, gpt_oss])
def test_the_experts_weight_gradients_can_be_deferred(build):
    def gradients(run):
        torch.manual_seed(0)
        for _ in range(2):  # the second adds to the first
            output = run(torch.randn(5, 32), torch.tensor([[2], [0], [2], [2], [0]]), torch.ones(5, 1))
            with state.accumulating(deferred):
                output.square().sum().backward()

    state, deferred = WeightGradients(is_fused=True), []
    plain, experts = (build().model.layers[0].mlp.experts for _ in range(2))
    gradients(plain)
    gradients(ExpertsUnit(experts, state))
    assert len(deferred) == 4 and experts.gate_up_proj.grad is None and experts.down_proj.grad is None
    for _, accumulate in deferred:
        accumulate()
    for got, want in zip(experts.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad)


@wide
@pytest.mark.parametrize("build", [mixtral, gpt_oss])
def test_selective_recomputation_sends_nothing_twice(build):
    def num_sent(trainer):
        calls, all_to_all = [], GlooGroup.all_to_all
        GlooGroup.all_to_all = lambda *args: calls.append(1) or all_to_all(*args)
        trainer.train()
        return len(calls)

    assert_matches_reference(script(build), SELECTIVE, EP2 | SELECTIVE)
    assert on_ranks(script(build, {"use_cpu": True}), EP2 | SELECTIVE, num_sent) == [2 * 2 * 2 * 4] * 2


@pytest.mark.parametrize("layout", [EP2 | CHECKPOINTING, pytest.param(EP2 | PP2 | TP2, marks=wide)], ids=["2", "4"])
def test_the_load_is_logged(layout):
    """Each token goes to two of the four experts, and both are on one rank."""

    def two_favourites():
        model = mixtral(4)
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, args: (args[0], args[1] * 0 + torch.arange(2).to(args[1]), args[2])
            )
        return model

    def logged(trainer):
        trainer.train()
        return [{k: v for k, v in log.items() if "experts" in k} for log in trainer.state.log_history if "loss" in log]

    ranks = 2 * layout.get("pipeline_parallel_degree", 1)
    want = {"experts/max_load": 2, "experts/rank_load": 2, "experts/unused": 0.5}
    assert on_ranks(Script(two_favourites), layout, logged, ranks) == [[want] * 2] * ranks


@pytest.mark.wide(but=["replicas"])
@pytest.mark.parametrize(
    ("layout", "ranks"), [({}, 2), (STAGE3, 4), (TP2 | STAGE3, 4), (PP2, 4)], ids=["replicas", "sharded", "tp", "pp"]
)
def test_replicas_that_finish_generating_at_different_times(layout, ranks):
    prompts = torch.arange(3, 15).view(2, 2, 3)

    def generate(model, replica):
        own = prompts[replica % 2].to(model.device)
        return model.eval().generate(own, max_new_tokens=2 + 3 * (replica % 2), do_sample=False).tolist()

    def on_replica(trainer):
        return trainer.args.dataset_rank, generate(trainer.model, trainer.args.dataset_rank)

    for replica, tokens in on_ranks(script(), EP2 | layout, on_replica, ranks):
        assert tokens == generate(mixtral(), replica)


@wide
def test_the_auxiliary_loss_with_every_other_axis():
    layouts = [SP2 | STAGE3, SP2 | PP2, CP2 | STAGE2, schedule("ZBV", 2) | STAGE3, PP2 | CHECKPOINTING]
    auxiliary = script(with_shared_expert, num_hidden_layers=4, **AUXILIARY)
    assert_matches_reference(auxiliary, *(EP2 | layout for layout in layouts), ranks=4)


@wide
def test_weights_in_bf16():
    def norm(trainer):
        trainer.train()
        return trainer.state.log_history[0]["grad_norm"]

    half = Script(lambda: mixtral(2, intermediate_size=48).bfloat16(), args={"max_steps": 1}, micro_batches=8)
    (want,) = on_ranks(half, None, norm, ranks=1)
    for layout in (EP2, EP2 | STAGE2):
        assert on_ranks(half, layout, norm, ranks=4) == pytest.approx([want] * 4, rel=0.02)


class ScaledExperts(MixtralExperts):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        return super().forward(hidden_states, top_k_index, top_k_weights) * self.scale


@wide
def test_a_weight_that_all_experts_share():
    def build():
        model = mixtral()
        for layer in model.model.layers:
            layer.mlp.experts.__class__ = ScaledExperts
            layer.mlp.experts.scale = torch.nn.Parameter(torch.linspace(0.5, 2, 32))
        return model

    assert_matches_reference(Script(build), EP2 | STAGE3, EP2 | TP2, EP4 | SP2, ranks=4)
