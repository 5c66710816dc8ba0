"""What DPO and GRPO add to a plan, and the row for plain stage 3."""

import tempfile

import pytest
import transformers
from parity import STAGE3, TRAINING
from ranks import run_ranks
from trl_runs import reward, rows_for, save_models

from trainer_ext import plan

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 16, "vocab_size": 32000}
LLAMA_1B = transformers.LlamaConfig(**SIZES, num_attention_heads=16, num_key_value_heads=2)
RUN = {"world_size": 4, "seq_len": 2048, "global_batch": 16}
FIXED = STAGE3 | {"sharding_parallel_degree": 4, "per_device_train_batch_size": 1, "activation_checkpointing": False}


def test_a_reference_doubles_the_weights_and_pairs_the_activations():
    sft, dpo, grpo = (plan(LLAMA_1B, **RUN, **FIXED, method=method)[0] for method in ("sft", "dpo", "grpo"))

    def over_sft(other, part):
        return other.memory_parts_gb[part] / sft.memory_parts_gb[part]

    assert over_sft(dpo, "weights") == over_sft(grpo, "weights") == pytest.approx(2, rel=0.05)
    assert over_sft(dpo, "optimizer") == over_sft(grpo, "activations") == 1
    assert over_sft(dpo, "activations") == pytest.approx(2, rel=0.1)
    assert sft.step_seconds < dpo.step_seconds < grpo.step_seconds


def grpo(engine, **settings):
    return plan(LLAMA_1B, **RUN | FIXED | {"method": "grpo", "engine": engine} | settings)[0]


WEIGHTS_GIB = 835e6 * 2 / 2**30  # LLAMA_1B's, in 16 bits


def test_the_copy_and_its_cache_count_while_they_exist():
    """Short rows, and many, so that generating is the peak."""
    many = {"seq_len": 128, "global_batch": 4096}
    copied, served = grpo("continuous_batching", **many), grpo("vllm_server", **many)
    parts = copied.memory_parts_gb
    assert parts["weights"] == pytest.approx(WEIGHTS_GIB + 2 * 2 * WEIGHTS_GIB / 4, rel=0.02)  # and two fp32 shards
    assert parts["activations"] == 1024 * 128 * (16 * 2 * 2 * 128 * 2) / 2**30  # rows, tokens, and a token's cache
    assert parts["gradients"] == 0 < served.memory_parts_gb["gradients"]


@pytest.mark.wide
def test_a_colocated_engine_keeps_its_share_unless_it_sleeps():
    awake, asleep, served = (grpo(engine).memory_gb for engine in ("vllm_colocate", "vllm_sleep", "vllm_server"))
    assert awake == pytest.approx(served + 0.3 * 80)
    assert 0.3 * 80 < asleep < awake
    with pytest.raises(ValueError, match=r"Raise vllm_gpu_memory_utilization from 0\.01, or use a vLLM server"):
        grpo("vllm_sleep", vllm_gpu_memory_utilization=0.01)
    with pytest.raises(ValueError, match="which a vLLM server would spare"):
        grpo("vllm_colocate", memory_gb=8)
    with pytest.raises(ValueError, match="are for method='grpo'"):
        plan(LLAMA_1B, **RUN, engine="vllm_server")


@pytest.mark.wide
def test_generating_takes_time_for_each_token_and_least_with_an_engine():
    short, long = (grpo("vllm_sleep", completion_len=count).step_seconds for count in (100, 1100))
    assert 1000 * 1.67e9 / 3.35e12 < long - short < 1000 * 2e9 / 3.35e12  # a token reads the weights and the cache
    on_stages = {"pipeline_parallel_degree": 4, "sharding": None, "sharding_parallel_degree": 1, "global_batch": 4096}
    assert grpo("continuous_batching", **on_stages).step_seconds < grpo("model", **on_stages).step_seconds


@pytest.mark.wide
def test_adapters_need_no_second_model():
    sft, dpo = (plan(LLAMA_1B, **RUN, **FIXED, method=method, lora_rank=8)[0] for method in ("sft", "dpo"))
    assert dpo.memory_parts_gb["weights"] == sft.memory_parts_gb["weights"]


@pytest.mark.parametrize(("memory_gb", "remark"), [(80, "plain stage 3"), (5.2, "plain stage 3, won't fit")])
@pytest.mark.wide(but=["80"])
def test_the_table_has_a_row_for_plain_stage_3(memory_gb, remark):
    plans = plan(LLAMA_1B, **RUN, memory_gb=memory_gb, tensor_parallel_degree=2, top=1)
    assert [each.arguments["tensor_parallel_degree"] for each in (*plans, plans.stage3)] == [2, 1]
    (row,) = (line for line in repr(plans).splitlines() if line.endswith(remark))
    assert row.split()[:3] == ["1", "4", "stage3"]


@pytest.mark.wide
def test_auto_parallel_counts_a_trainers_reference_and_its_completions(tmp_path):
    def reasons():
        from trainer_ext.planner import auto
        from trainer_ext.trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

        reports = []
        auto.report = reports.append
        settings = TRAINING | {"output_dir": str(tmp_path), "auto_parallel": True, "bf16": False}
        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            DPOTrainer(f"{models}/policy", None, DPOConfig(**settings), train_dataset=rows_for("DPO", 8))
            args = GRPOConfig(**settings, num_generations=2, beta=0.1, max_completion_length=100)
            args.use_transformers_continuous_batching = True
            trainer = GRPOTrainer(f"{models}/policy", reward, args, rows_for("GRPO", 8))
        return reports, max(map(len, trainer.processing_class(list(trainer.train_dataset["prompt"]))["input_ids"]))

    ((dpo, grpo), longest), _ = run_ranks(2, reasons)
    assert "frozen models with 1 times the trained one's weights, 2 rows for each example" in dpo
    assert "frozen models with 1 times" in grpo
    assert "counted at 100 new tokens a row, by continuous batching" in grpo
    assert f"{longest + 100} tokens a row" in grpo
