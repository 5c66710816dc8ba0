"""Generation by continuous batching and by vLLM: the engine has the trained weights, and updates are one process's."""

import contextlib
import functools
import tempfile
from dataclasses import dataclass

import pytest
import stand_in_vllm
import torch
import transformers
from parity import CP2, PP2, SP2, STAGE1, STAGE2, STAGE3, TP2, TRAINING, tiny_model
from ranks import GPU, run_ranks
from recipe_models import byte_tokenizer
from safetensors.torch import load_file
from trl_runs import ENDS, Run, assert_all_match, follows_a_tool, generate_turn, reward, save_models

from trainer_ext import Refusal

EP2 = {"expert_parallel_degree": 2}
OFFLOADED = STAGE3 | {"offload": "parameters"}
LAYOUTS = [{}, STAGE1, STAGE2, STAGE3, OFFLOADED, TP2, SP2, CP2, PP2]
PROMPTS = [[21, 22, 23], [40, 41], [50, 33, 27, 60]]
BATCHING = {"use_transformers_continuous_batching": True}
COLOCATED = {"use_vllm": True, "vllm_mode": "colocate"}
ENGINES = {"batching": BATCHING, "colocated": COLOCATED, "sleeping": COLOCATED | {"vllm_enable_sleep_mode": True}}
PLAIN_LOAD = {"device_map": None, "use_kernels": False}  # on a GPU, TRL would fetch kernels from the hub
ON_GPU = {"use_cpu": False, "model_init_kwargs": PLAIN_LOAD}
ALL = [*ENGINES, "server"]


@contextlib.contextmanager
def engine(kind, policy="policy"):
    """The trainer's arguments."""
    if kind != "server":
        yield ENGINES[kind]
        return
    with tempfile.TemporaryDirectory() as models:
        save_models(models)
        with stand_in_vllm.server(f"{models}/{policy}") as args:
            yield args


@dataclass
class EngineRun(Run):
    def trainer(self, layout, models, folder):
        stand_in_vllm.install()
        # With a seed, the stand-in's texts differ within a group, and depend on the prompt and the weights alone.
        seeded = {"generation_kwargs": {"seed": 0}} if self.args.get("use_vllm") and not self.samples else {}
        # TRL's own continuous batching evaluates in training mode, so plain `generate` is the reference.
        left_out = BATCHING if layout is None else {}
        args = {name: value for name, value in self.args.items() if name not in left_out} | seeded
        trainer = Run.trainer(Run(**vars(self) | {"args": args}), layout, models, folder)
        if layout is None and args.get("use_vllm") and self.policy == "mixture":  # TRL 1.20 sends its fused names
            trainer.vllm_generation._iter_named_params = lambda: iter(as_saved(trainer).items())
        return trainer


def as_saved(trainer):
    with tempfile.TemporaryDirectory() as folder:
        trainer.model.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors")
        return {name: tensor.to(trainer.args.device) for name, tensor in saved.items()}


def engines_texts(trainer, prompts=PROMPTS, is_greedy=True):
    if trainer.args.use_vllm:
        trainer.vllm_generation.temperature = 0.0 if is_greedy else 1.0
        try:
            return trainer.vllm_generation.generate(prompts, None, 1)[1]
        finally:
            trainer.vllm_generation.temperature = 1.0
    return generate_turn(trainer, prompts, 1)


def models_texts(trainer):
    """From the model as it is split, and so by none of the engine's code."""
    settings = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": ENDS}
    return [trainer.generate(torch.tensor([each]), **settings)[0, len(each) :].tolist() for each in PROMPTS]


def has_trained_weights(trainer):
    trained = models_texts(trainer)
    assert engines_texts(trainer) == trained
    return trained


def on_ranks(function, run, layout, tmp_path, ranks=2):
    def with_trainer():
        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            return function(functools.partial(run.trainer, layout, models, str(tmp_path)))

    return run_ranks(ranks, with_trainer, limit_s=400)


class ChangesItsText:
    def train(self, *args, **kwargs):
        texts = has_trained_weights if hasattr(self, "gather_model") else None
        before = texts and texts(self)
        output = super().train(*args, **kwargs)
        assert texts is None or texts(self) != before, "The updates are too small to show a stale engine"
        return output


def assert_engine_keeps_the_result(kind, cases, policy="policy", ranks=2, **device):
    """`cases` are (method, whether it has adapters, layouts), and maybe more arguments."""
    with engine(kind, policy) as args:
        runs = []
        for method, lora, layouts, *more in cases:
            settings = args | {"learning_rate": 0.5} | dict(*more)
            runs.append((EngineRun(method, lora, settings, mixin=ChangesItsText, policy=policy), layouts))
        assert_all_match(*runs, ranks=ranks, **device)


@pytest.mark.parametrize(("kind", "lora", "layout"), [("batching", False, STAGE3), ("sleeping", True, TP2)])
def test_the_engine_follows_updates_that_are_one_processs(kind, lora, layout):
    assert_engine_keeps_the_result(kind, [("GRPO", lora, [layout])])


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "layout"), [("server", OFFLOADED), ("sleeping", PP2)])
def test_vllm_gets_its_weights_on_the_gpu(kind, layout):
    assert_engine_keeps_the_result(kind, [("GRPO", True, [layout], ON_GPU)], device=GPU)


@pytest.mark.trl_matrix
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ALL)
def test_on_every_layout(kind, lora):
    assert_engine_keeps_the_result(kind, [("GRPO", lora, LAYOUTS)])


@pytest.mark.trl_matrix
@pytest.mark.parametrize("kind", ["batching", "sleeping", "server"])
def test_for_experts(kind):
    assert_engine_keeps_the_result(kind, [("GRPO", False, [EP2])], policy="mixture")


@pytest.mark.trl_matrix
@pytest.mark.parametrize("kind", ["batching", "sleeping", "server"])
def test_for_the_other_trainers_and_in_the_middle_of_a_step(kind):
    cases = [("RLOO", True, [STAGE3, PP2]), ("GRPO", False, [STAGE1, STAGE2, STAGE3, PP2], {"steps_per_generation": 2})]
    assert_engine_keeps_the_result(kind, cases + [("Distillation", False, [STAGE3, TP2])] * (kind != "batching"))


@pytest.mark.trl_matrix
@pytest.mark.parametrize("kind", ["batching", "sleeping", "server"])
def test_on_several_replicas_of_several_ranks(kind):
    layouts = [TP2 | STAGE3, PP2 | {"hybrid_parallel_topo_order": "sharding_first"}, PP2]
    assert_engine_keeps_the_result(kind, [("GRPO", False, layouts)], ranks=4)


class ChecksEachGeneration:
    """Asks the engine where TRL would, with whatever weights it has there."""

    def _generate_single_turn(self, *args, **kwargs):
        if not vars(self).get("is_checking"):
            self.is_checking = True
            self.seen.append(engines_texts(self))
            self.is_checking = False
        return super()._generate_single_turn(*args, **kwargs)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["batching", "colocated", "server"])
def test_the_engine_is_never_stale(kind, tmp_path):
    """In each case the weights change and the step's number does not, which is all that TRL looks at."""

    def seen_in(trainer, call):
        trainer.seen = []
        call()
        return trainer.seen

    def scenario(build):
        trainer = build()
        texts = [models_texts(trainer)]

        class Notes(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                texts.append(models_texts(trainer))

        trainer.add_callback(Notes)
        start, first, second = seen_in(trainer, trainer.train)[0], *texts[1:]
        trainer.remove_callback(Notes)
        assert start == texts[0] != first != second
        assert trainer.seen[-1] == second  # the evaluation after the last update
        assert trainer.state.best_global_step == 1
        assert {str(each) for each in seen_in(trainer, trainer.evaluate)} == {str(first)}
        trainer.args.load_best_model_at_end = False
        trainer.train(f"{tmp_path}/checkpoint-2")  # nothing is left to train
        assert seen_in(trainer, trainer.evaluate)[0] == second
        assert seen_in(trainer, functools.partial(trainer.train, f"{tmp_path}/checkpoint-1"))[0] == first

    class EarlierIsBetter(ChecksEachGeneration):
        def evaluate(self, *args, **kwargs):
            return super().evaluate(*args, **kwargs) | {"eval_loss": self.state.global_step}

    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "load_best_model_at_end": True}
    with engine(kind) as args:
        run = EngineRun("GRPO", args=args | saving | {"learning_rate": 0.5}, mixin=EarlierIsBetter)
        on_ranks(scenario, run, STAGE3, tmp_path)


@pytest.mark.wide
@pytest.mark.parametrize("kind", ["batching", "sleeping"])
def test_a_replicas_ranks_sample_different_texts_and_stay_in_step(kind, tmp_path):
    def sample(build):
        trainer = build()
        torch.manual_seed(0)
        first, second = (engines_texts(trainer, [PROMPTS[0]] * 16, is_greedy=False) for _ in range(2))
        assert first[:8] != first[8:] and first != second
        assert len({tuple(each) for each in first[:8]}) > 4
        assert len(engines_texts(trainer, PROMPTS[:1])) == 1  # which leaves a rank without any
        if kind == "sleeping":
            llm = trainer.vllm_generation.llm
            assert llm.asleep and llm.num_prompts in (16, 17)
        return first, torch.rand(()).item()

    results = on_ranks(sample, EngineRun("GRPO", args=ENGINES[kind], samples=True), TP2, tmp_path)
    assert results[0] == results[1]


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "layout"), [("batching", PP2), ("sleeping", STAGE3), ("sleeping", TP2)])
def test_a_rollout_function_generates_as_often_as_it_likes(kind, layout, tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        for _ in range(1 + trainer.accelerator.process_index):
            trainer.seen = engines_texts(trainer)
        completions = [[30 + index, 2] for index in range(len(ids))]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": [[-4.0, -4.0]] * len(ids)}

    def train(build):
        trainer = build()
        texts = models_texts(trainer)
        trainer.train()
        assert vars(trainer).get("seen", texts) == texts
        return "seen" in vars(trainer)

    extras = {"rollout_func": rollout, "reward_funcs": reward}
    run = EngineRun("GRPO", args=ENGINES[kind] | {"max_steps": 1}, extras=lambda _: extras)
    assert on_ranks(train, run, layout, tmp_path) == [True, layout is STAGE3]


@pytest.mark.wide
@pytest.mark.parametrize(("layout", "ranks"), [({}, 1), (STAGE1, 2), (STAGE3, 2), (TP2, 2)])
def test_continuous_batching_casts_no_trained_weight_and_keeps_no_copy(layout, ranks, tmp_path):
    def train(build):
        trainer = build()
        before = {name: tensor.clone() for name, tensor in trainer.named_weights()}
        trainer.train()
        torch.testing.assert_close(dict(trainer.named_weights()), before, rtol=0, atol=0)
        assert trainer._engine.backend._copy is None

    args = BATCHING | {"bf16": True, "cast_lm_head_to_fp32": True, "max_steps": 1, "learning_rate": 0.0}
    on_ranks(train, EngineRun("GRPO", args=args), layout, tmp_path, ranks)


@pytest.mark.wide
@pytest.mark.parametrize("layout", [{}, STAGE3, TP2, PP2], ids=["data", "stage3", "tensor", "pipeline"])
def test_the_copy_follows_later_hooks_and_the_adapters_settings(layout, tmp_path):
    def texts(build):
        trainer = build()
        model = trainer.model
        seen = [has_trained_weights(trainer)]
        layer = model.base_model.model.model.layers[0]
        with layer.mlp.register_forward_hook(lambda module, args, kwargs, output: -5 * output, with_kwargs=True):
            seen.append(has_trained_weights(trainer))
        layer.mlp.down_proj.scale_layer(30)
        seen.append(has_trained_weights(trainer))
        with model.disable_adapter():
            seen.append(has_trained_weights(trainer))
        layer.mlp.down_proj.unscale_layer(30)
        assert has_trained_weights(trainer) == seen[0]
        assert len(set(map(str, seen))) == len(seen)

    on_ranks(texts, EngineRun("GRPO", True, BATCHING), layout, tmp_path)


@pytest.mark.wide
@pytest.mark.parametrize("layout", [{}, STAGE3], ids=["data", "stage3"])
def test_continuous_batching_unpacks_a_quantized_base(layout, tmp_path):
    def train(build):
        trainer = build()
        before = has_trained_weights(trainer)
        trainer.train()
        assert has_trained_weights(trainer) != before

    def quantized(_):
        return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "reward_funcs": reward}

    args = BATCHING | {"learning_rate": 2.0}
    on_ranks(train, EngineRun("GRPO", True, args, extras=quantized), layout, tmp_path)


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "layout"), [("server", STAGE3), ("sleeping", STAGE3), ("batching", TP2)])
def test_one_replica_goes_on_calling_tools(kind, layout, tmp_path):
    def roll() -> int:
        """Roll a die."""
        return 4

    def train(args):
        stand_in_vllm.install()
        import datasets
        from trl.chat_template_utils import qwen3_chat_template

        from trainer_ext.trl import GRPOConfig, GRPOTrainer

        class FirstReplicaRolls(GRPOTrainer):
            def _generate_single_turn(self, prompt_ids, *args, **kwargs):
                if follows_a_tool(args, kwargs) or self.accelerator.topology.batch.rank:
                    return super()._generate_single_turn(prompt_ids, *args, **kwargs)
                super()._generate_single_turn(prompt_ids, *args, **kwargs)
                call = tokenizer('<tool_call>\n{"name": "roll", "arguments": {}}\n</tool_call><|im_end|>').input_ids
                logprobs = [[-1.0] * len(call) for _ in prompt_ids] if self.use_vllm else None
                return [call[:] for _ in prompt_ids], logprobs, None

        tokenizer = byte_tokenizer(qwen3_chat_template)
        tokenizer.backend_tokenizer.post_processor = None
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "</s>"})
        few_tokens = {"max_tokens" if kind != "batching" else "max_new_tokens": 2}
        settings = {"num_generations": 2, "max_completion_length": 200, "generation_kwargs": few_tokens, "bf16": False}
        config = GRPOConfig(str(tmp_path), **TRAINING | {"max_steps": 1} | settings | args | layout)
        rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Go"}]}] * 2)
        trainer = FirstReplicaRolls(folder, reward, config, rows, rows, tokenizer, tools=[roll])
        trainer.train()
        return trainer.state.log_history[0]["tools/call_frequency"], trainer.evaluate()["eval_tools/call_frequency"]

    folder = str(tmp_path / "model")
    tiny_model(num_hidden_layers=1, vocab_size=259, max_position_embeddings=2048).save_pretrained(folder)
    with stand_in_vllm.server(folder) if kind == "server" else contextlib.nullcontext(ENGINES.get(kind)) as args:
        frequency = 1.0 if layout is TP2 else 0.5
        assert run_ranks(2, train, args) == [(frequency, frequency)] * 2


@pytest.mark.wide
def test_what_cannot_work_is_every_ranks_error(tmp_path):
    def attempts():
        from trainer_ext.training.engines import continuous_batching

        def trainer(args):
            return EngineRun("GRPO", args=args).trainer(TP2, models, str(tmp_path))

        def fails(*_, **__):
            raise MemoryError("no room for a batch")

        with tempfile.TemporaryDirectory() as models, pytest.MonkeyPatch.context() as patches:
            save_models(models)
            with pytest.raises(Refusal, match=r'colocated engine has one GPU.*vllm_mode="server"'):
                trainer(COLOCATED | {"vllm_tensor_parallel_size": 2})
            built = trainer(BATCHING)
            is_second = built.accelerator.topology.rank == 1
            if is_second:  # transformers logs this, and returns what it has
                patches.setattr(transformers.ContinuousBatchingManager, "_generation_step", fails)
            with pytest.raises(RuntimeError, match=r"Rank 1 failed.*no room for a batch"):
                built.train()
            if is_second:
                patches.setattr(continuous_batching, "free_bytes", lambda _: 1000)
            with pytest.raises(Refusal, match=r"needs a whole copy of the model.*Use a vLLM server"):
                built.train()

    run_ranks(2, attempts)
