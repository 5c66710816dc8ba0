"""Trainers that generate: one process's result on any number of replicas, and one answer for all ranks of a replica."""

import random
import tempfile
import time

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from parity import CP2, PP2, STAGE3, TP2, TRAINING, tiny_model
from ranks import run_ranks
from trl_runs import Run, assert_all_match, follows_a_tool, generate_turn, reward, rows_for, save_models

from trainer_ext.upstream.trl.joined_batches import join_batches

pytestmark = pytest.mark.parity

ENTROPY = {"top_entropy_quantile": 0.5, "entropy_coef": 0.1}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2, "max_steps": 3}
ROUTED = {"router_aux_loss_coef": 0.5}


def test_replicas_train_on_one_processs_micro_batches():
    spans_steps = {"loss_type": "bnpo", "generation_batch_size": 16, "max_steps": 3}
    assert_all_match((Run("GRPO", args=spans_steps | ENTROPY | ADAPTIVE, num_rows=16), [{}]))


@pytest.mark.trl_matrix
@pytest.mark.parametrize(
    "cases",
    [
        [(Run("GRPO", args={"loss_type": each}), [{}]) for each in ("grpo", "dr_grpo", "cispo", "sapo", "vespo")],
        [(Run("GRPO", args={"loss_type": "luspo", "importance_sampling_level": "sequence"}), [{}])],
        [(Run("GRPO", args=ADAPTIVE, after=lambda trainer: trainer.entropy_coef), [STAGE3, PP2])],
        [(Run(method, policy="mixture", args=ROUTED), [{}]) for method in ("GRPO", "RLOO")],
        [(Run("RLOO", args={"steps_per_generation": 6, "num_iterations": 2, "max_steps": 4}), [{}, PP2])],
        [(Run("GRPO", policy="learned_positions", args={"steps_per_generation": 2, "num_iterations": 3}), [{}])],
    ],
    ids=["losses", "sequences", "adaptive entropy", "routers", "uneven periods", "learned positions"],
)
def test_settings_that_depend_on_a_micro_batchs_rows(cases):
    assert_all_match(*cases)


@pytest.mark.trl_matrix
def test_replicas_beside_a_pipeline():
    assert_all_match((Run("GRPO", args={"loss_type": "bnpo", "steps_per_generation": 8} | ADAPTIVE), [PP2]), ranks=4)


def test_joined_batches_are_padded_as_trl_pads():
    def share(prompt, completion, **others):
        tensors = {"prompt_ids": prompt, "completion_ids": completion, "tool_mask": [0] * len(completion)} | others
        return {name: torch.tensor([row]) for name, row in tensors.items()} | {"count": torch.tensor(5)}

    with_image = share([4], [5, 6], token_type_ids=[1, 0, 0], pixel_values=[0.5]) | {"num_images": [1]}
    joined = join_batches([share([1, 2], [3]), with_image], pad_token_id=9)
    assert {name: torch.as_tensor(value).tolist() for name, value in joined.items()} == {
        "prompt_ids": [[1, 2], [9, 4]],
        "completion_ids": [[3, 9], [5, 6]],
        "tool_mask": [[0, 1], [0, 0]],
        "count": 5,
        "token_type_ids": [[0, 0, 0, 0], [0, 1, 0, 0]],
        "pixel_values": [[0.5]],
        "num_images": [0, 1],
    }


def noise():
    return random.SystemRandom().random()


def trained_with_noise(layout, folder, build):
    """What this rank logged, which of the user's code it ran, and the last batches that it trained on."""
    from trainer_ext.trl import GRPOConfig, GRPOTrainer

    calls = []
    settings = TRAINING | {"num_generations": 2, "bf16": False, "beta": 0.0, "gradient_accumulation_steps": 2}
    trainer = build(GRPOTrainer, lambda **more: GRPOConfig(folder, **settings | layout | more), calls)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    logs = [{key: log[key] for key in log if "_time" not in key} for log in trainer.state.log_history[:-1]]
    batches = [{name: value.tolist() for name, value in batch.items()} for batch in trainer._buffered_inputs]
    return logs, sorted(set(calls)), batches


def judged_rollouts(models):
    import peft

    def build(cls, config, calls):
        def judge(completions, log_metric, handle, **_):
            calls.append("judge")
            log_metric("mood", noise())
            return [noise() for _ in completions]

        async def slow_judge(completions, **_):
            calls.append("slow judge")
            return [noise() for _ in completions]

        def rollout(prompts, trainer):
            """It samples, and calls the model a random number of times, once without its adapters."""
            calls.append("rollout")
            torch.rand(int(9 * noise()))
            ids = [[20 + int(9 * noise()), 30] for _ in prompts]
            batch = torch.tensor(ids, device=trainer.args.device)
            with torch.no_grad(), trainer.model.disable_adapter():
                without = trainer.model(batch).logits
            np.testing.assert_allclose(without.cpu(), base(batch.cpu()).logits.detach(), atol=1e-4)
            for _ in range(1 + int(2 * noise())):
                completions = generate_turn(trainer, ids, 2)
            return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "handle": (x for x in ids)}

        base = transformers.AutoModelForCausalLM.from_pretrained(f"{models}/policy")
        return cls(
            f"{models}/policy",
            [judge, slow_judge, f"{models}/scorer"],
            config(max_completion_length=4),
            rows_for("GRPO", 16),
            rollout_func=rollout,
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False),
        )

    return build


def in_environment(cls, config, calls):
    import datasets
    from trl.chat_template_utils import qwen3_chat_template

    class Dice:
        def reset(self, **_):
            calls.append("reset")
            self.total = 0.0
            return f" {noise():.3f}"

        def roll(self) -> float:
            """Roll it."""
            calls.append("tool")
            self.total += noise()
            return round(self.total, 3)

        def get_reward(self):
            return self.total

    class CallsTheTool(cls):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            if follows_a_tool(args, kwargs):
                self.generation_config.max_new_tokens = 3
                return super()._generate_single_turn(prompt_ids, *args, **kwargs)
            call = '<tool_call>\n{"name": "roll", "arguments": {}}\n</tool_call><|im_end|>'
            return [self.processing_class(call)["input_ids"] for _ in prompt_ids], None, None

    letters = tokenizers.pre_tokenizers.ByteLevel
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(sorted(letters.alphabet()))}, []))
    core.pre_tokenizer = letters(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>")
    tokenizer.chat_template = qwen3_chat_template
    model = tiny_model(num_hidden_layers=2, vocab_size=len(tokenizer), max_position_embeddings=2048)
    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Go"}]}] * 4)
    args = config(max_completion_length=200, max_steps=1)
    return CallsTheTool(model, None, args, rows, processing_class=tokenizer, environment_factory=Dice)


@pytest.mark.wide(but=["rollouts-tensor"])
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [(TP2, 2), (CP2, 2), (PP2, 2), (TP2 | STAGE3, 4)],
    ids=["tensor", "context", "pipeline", "sharded"],
)
@pytest.mark.parametrize("kind", ["rollouts", "environments"])
def test_a_replicas_first_rank_asks_and_all_train_on_its_answer(kind, layout, ranks, tmp_path):
    def train():
        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            build = judged_rollouts(models) if kind == "rollouts" else in_environment
            return trained_with_noise(layout, str(tmp_path), build)

    results = run_ranks(ranks, train, limit_s=400)
    asked = ["judge", "rollout", "slow judge"] if kind == "rollouts" else ["reset", "tool"]
    assert [calls for _, calls, _ in results] == [asked, []] * (ranks // 2)
    logs, _, batches = results[0]
    assert logs[0]["grad_norm"] > 0
    assert [(each[0], each[2]) for each in results] == [(logs, batches)] * ranks


@pytest.mark.wide
def test_an_error_in_a_reward_is_every_ranks(tmp_path):
    def train():
        def fails(**_):
            raise KeyError("no answer")

        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            trainer = Run("RLOO", extras=lambda _: {"reward_funcs": fails}).trainer(TP2, models, str(tmp_path))
            with pytest.raises(KeyError, match="no answer"):
                trainer.train()

    run_ranks(2, train)


@pytest.mark.wide
def test_step_time_holds_what_a_pipeline_does_ahead(tmp_path):
    def train():
        def slow(**kwargs):
            time.sleep(2)
            return reward(**kwargs)

        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            trainer = Run("GRPO", extras=lambda _: {"reward_funcs": slow}).trainer(PP2, models, str(tmp_path))
            trainer.train()
            return [log["step_time"] >= 2 for log in trainer.state.log_history if "step_time" in log]

    assert run_ranks(2, train) == [[True, True]] * 2
