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
    assert sft.step_seconds < grpo.step_seconds < dpo.step_seconds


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
            trainer = GRPOTrainer(f"{models}/policy", reward, args, rows_for("GRPO", 8))
        return reports, max(map(len, trainer.processing_class(list(trainer.train_dataset["prompt"]))["input_ids"]))

    ((dpo, grpo), longest), _ = run_ranks(2, reasons)
    assert "frozen models with 1 times the trained one's weights, 2 rows for each example" in dpo
    assert "frozen models with 1 times" in grpo
    assert f"{longest + 100} tokens a row" in grpo
