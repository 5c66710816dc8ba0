"""What is trained. Weights and batches follow from seeds, so every contender gets the same ones."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, PreTrainedModel, Qwen3MoeConfig

from benchmarks.device import local_device

LEARNING_RATE = 1e-4
MAX_GRAD_NORM = 1.0
PADDING = -100
END = 1  # the token that ends an answer. DPO and GRPO pad with 0


class Prompt(NamedTuple):
    ids: list[int]
    answers: list[list[int]]


@dataclass(frozen=True)
class Workload:
    """A random model and the shape of its steps. The defaults are workload W."""

    family: Literal["llama", "gpt2"] = "llama"
    hidden_size: int = 512
    intermediate_size: int = 1408
    num_layers: int = 8
    num_heads: int = 8
    num_kv_heads: int = 4
    vocab_size: int = 8192
    sequence_length: int = 256
    micro_batch_size: int = 2
    num_micro_batches: int = 8  # in one step, over all replicas
    is_tied: bool = False  # a Llama's embedding and head
    is_ragged: bool = False
    has_one_width: bool = True  # each ragged micro-batch has a row of the full length
    bf16: bool = False  # autocast
    lora_rank: int = 0  # on all linear layers. With `bf16`, the base is in bf16
    lora_dropout: float = 0.0
    num_experts: int = 0  # makes it a Qwen3 mixture in bf16, whose tokens each take four
    # A micro-batch of DPO counts pairs, and one of GRPO the completions of one prompt.
    method: Literal["sft", "dpo", "grpo"] = "sft"
    prompt_lengths: tuple[int, int] = (0, 0)  # the least and the most
    answer_lengths: tuple[int, int] = (0, 0)  # with the token that ends one

    def build_model(self) -> Any:
        """On a GPU where there is one, which draws billions of numbers in a second."""
        torch.manual_seed(0)
        with local_device():
            model = self._build_base()
        if not self.lora_rank:
            return model.bfloat16() if self.num_experts else model
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(
            r=self.lora_rank, lora_dropout=self.lora_dropout, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        return get_peft_model(model.bfloat16() if self.bf16 else model, adapters)

    def _build_base(self) -> PreTrainedModel:
        if self.family == "gpt2":
            # Dropout is off because its masks, and so the losses, would differ between layouts.
            gpt2 = GPT2Config(
                n_embd=self.hidden_size,
                n_inner=self.intermediate_size,
                n_layer=self.num_layers,
                n_head=self.num_heads,
                vocab_size=self.vocab_size,
                bos_token_id=0,
                eos_token_id=0,
                embd_pdrop=0.0,
                attn_pdrop=0.0,
                resid_pdrop=0.0,
                use_cache=False,
            )
            return GPT2LMHeadModel(gpt2)
        sizes = {
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.sequence_length,
            "tie_word_embeddings": self.is_tied,
            "use_cache": False,
        }
        experts = {"num_experts": self.num_experts, "moe_intermediate_size": self.intermediate_size}
        config = Qwen3MoeConfig(**sizes, **experts, num_experts_per_tok=4) if self.num_experts else LlamaConfig(**sizes)
        return AutoModelForCausalLM.from_config(config)

    def build_tokens(self, num_steps: int) -> torch.Tensor:
        """Token ids of shape (step, micro-batch, sequence, position), and `PADDING` where a row has ended.

        They follow Zipf's law. With uniform ones the loss would hardly move, whatever the update.
        """
        shape = torch.Size((num_steps, self.num_micro_batches, self.micro_batch_size, self.sequence_length))
        frequencies = 1 / torch.arange(1, self.vocab_size + 1)
        generator = torch.Generator().manual_seed(1)
        tokens = torch.multinomial(frequencies, shape.numel(), True, generator=generator).view(shape)
        if not self.is_ragged:
            return tokens
        longest = self.sequence_length
        lengths = torch.randint(longest // 8, longest + 1, (*shape[:-1], 1), generator=generator.manual_seed(2))
        if self.has_one_width:
            lengths[:, :, 0] = longest
        return tokens.where(torch.arange(longest) < lengths, PADDING)

    def build_prompts(self, num_steps: int) -> list[Prompt]:
        """For DPO or GRPO, in the order of training."""
        random = np.random.default_rng(1)

        def text(least: int, most: int) -> list[int]:
            return random.integers(END + 1, self.vocab_size, random.integers(least, most + 1)).tolist()

        num_answers = 2 if self.method == "dpo" else self.micro_batch_size
        num_prompts = num_steps * self.num_micro_batches * (self.micro_batch_size if self.method == "dpo" else 1)
        return [
            Prompt(text(*self.prompt_lengths), [[*text(*self.answer_lengths)[1:], END] for _ in range(num_answers)])
            for _ in range(num_prompts)
        ]

    def count_tokens(self, num_steps: int) -> list[int]:
        """In each step, without padding. A prompt counts once for each of its answers."""
        if self.method == "sft":
            return (self.build_tokens(num_steps) != PADDING).flatten(1).sum(1).tolist()
        counts = [len(ids) + len(answer) for ids, answers in self.build_prompts(num_steps) for answer in answers]
        return np.reshape(counts, (num_steps, -1)).sum(1).tolist()

    def ragged(self) -> Self:
        return replace(self, is_ragged=True, micro_batch_size=8, num_micro_batches=4)

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return self._build_base().num_parameters()

    @property
    def tokens_per_step(self) -> int:
        """With any padding."""
        return self.num_micro_batches * self.micro_batch_size * self.sequence_length

    @property
    def flops_per_step(self) -> int:
        """Forward and backward of the linear layers and of causal attention."""
        kv_size = self.hidden_size // self.num_heads * self.num_kv_heads
        projections = 2 * self.hidden_size + 2 * kv_size
        mlp = (3 if self.family == "llama" else 2) * self.intermediate_size
        layer = projections + mlp + self.sequence_length
        return 6 * self.hidden_size * (self.num_layers * layer + self.vocab_size) * self.tokens_per_step

    def shrunk(self) -> Self:
        """The same depth and micro-batches at a size that trains in milliseconds."""
        return replace(
            self,
            hidden_size=8 * self.num_heads,
            intermediate_size=128,
            vocab_size=512,
            sequence_length=16,
            prompt_lengths=(10, 12),
            answer_lengths=(2, 4),
        )

    def shrunk_to_rehearse(self) -> Self:
        """For the pretend GPU, where each operator is slow."""
        small = replace(self, num_layers=2, num_heads=4, num_kv_heads=2, micro_batch_size=2)
        fewest = 1 if self.method == "sft" else 2  # so that completions change micro-batches
        return replace(small.shrunk(), num_micro_batches=max(self.num_micro_batches // 4, fewest))


W = Workload()
_ON_PROMPTS = replace(W, sequence_length=512, num_micro_batches=2)
P = replace(_ON_PROMPTS, method="dpo", micro_batch_size=4, prompt_lengths=(128, 384), answer_lengths=(16, 128))
R = replace(_ON_PROMPTS, method="grpo", micro_batch_size=8, prompt_lengths=(256, 384), answer_lengths=(16, 64))

# W's batches at half the length, since a token costs three times as much.
DISTILGPT2 = Workload(
    family="gpt2",
    hidden_size=768,
    intermediate_size=3072,
    num_layers=6,
    num_heads=12,
    num_kv_heads=12,
    vocab_size=50257,
    sequence_length=128,
)

# Llama 3.2 1B's shape, Llama 3.1 8B's, and SmolLM2-135M's.
G1 = Workload("llama", 2048, 8192, 16, 32, 8, 128256, 2048, 4, 4, is_tied=True, bf16=True)
G1_RAGGED = replace(G1, is_ragged=True, has_one_width=False, num_micro_batches=8)
GP = replace(G1, method="dpo", num_micro_batches=2, prompt_lengths=(512, 1536), answer_lengths=(64, 512))
GR = replace(GP, method="grpo", micro_batch_size=8, prompt_lengths=(1024, 1536), answer_lengths=(64, 256))
G2 = Workload("llama", 4096, 14336, 32, 32, 8, 128256, 4096, 1, 4, bf16=True, lora_rank=16)
G3 = Workload("llama", 576, 1536, 30, 9, 3, 49152, 512, 4, 4, is_tied=True, bf16=True)
MIXTURE = Workload("llama", 2048, 768, 8, 16, 4, 32768, 2048, 4, 4, bf16=True, num_experts=32)
LLAMA_8B = replace(G2, sequence_length=8192, num_micro_batches=8, lora_rank=0)
