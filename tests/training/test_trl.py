"""TRL's trainers on our layouts, against TRL in one process. The table in docs/trl.md says what is expected."""

import os
import pickle
import re
import tempfile

import pytest
import transformers
from parity import CP2, PP2, SP2, STAGE1, STAGE2, STAGE3, TP2, TRAINING
from ranks import ROOT, run_ranks
from trl_runs import Run, assert_all_match, generate_turn, local_size, reward, rows_for, save_models

from strategies.mesh.layout import Layout

pytestmark = pytest.mark.parity

COLUMNS = {
    "data": [{}],
    "sharding": [STAGE1, STAGE2, STAGE3],
    "tensor": [TP2, SP2],
    "context": [CP2],
    "pipeline": [PP2],
}
TABLE = {
    method: dict(zip(COLUMNS, cells.split(" | "), strict=True))
    for method, cells in re.findall(r"^\| `(\w+)Trainer` \| (.*) \|$", (ROOT / "docs/trl.md").read_text(), re.MULTILINE)
}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}
PRECOMPUTED = {"precompute_ref_log_probs": True}


def assert_as_documented(cases):
    """`cases` are pairs of a run and its layouts, each with the table's columns that it stands for."""
    assert {TABLE[run.method][column] for run, each in cases for _, columns in each for column in columns} == {"yes"}
    assert_all_match(*[(run, [layout for layout, _ in layouts]) for run, layouts in cases])


@pytest.mark.trl_matrix
@pytest.mark.parametrize("method", TABLE)
def test_every_cell_of_the_table(method):
    layouts = [(layout, [column]) for column, each in COLUMNS.items() for layout in each]
    assert_as_documented([(Run(method, lora), layouts) for lora in (False, True)])


def test_some_cells_of_each_row():
    data, sharding, tensor, context, pipeline = ((layouts[-1], [column]) for column, layouts in COLUMNS.items())
    assert_as_documented(
        [
            (Run("SFT"), [tensor, pipeline]),
            (Run("DPO", lora=True), [sharding, pipeline]),
            (Run("KTO"), [data, context, pipeline]),
            (Run("ORPO", lora=True), [tensor]),
            (Run("Reward"), [pipeline]),
            (Run("GKD", args={"lmbda": 1.0}), [sharding]),
            (Run("Distillation"), [sharding, pipeline]),
            (Run("GRPO", samples=True), [tensor, pipeline]),
            (Run("RLOO", lora=True), [data]),
        ]
    )


@pytest.mark.parametrize(
    "methods", [["GRPO"], pytest.param([each for each in TABLE if each != "GRPO"], marks=pytest.mark.trl_matrix)]
)
@pytest.mark.wide
def test_sharding_with_tensor_parallelism(methods):
    assert_all_match(
        *[(Run(method, lora=index % 2 == 1), [STAGE3 | TP2]) for index, method in enumerate(methods)], ranks=4
    )


@pytest.mark.wide
def test_the_reference_is_split_and_follows_the_policy():
    def is_split_alike(trainer):
        num_ranks = int(os.environ.get("WORLD_SIZE", 1))
        size = local_size(trainer.ref_model)
        return size == local_size(trainer.model) and size < 1.1 * trainer.get_num_trainable_parameters() / num_ranks

    assert_all_match(
        (Run("DPO", args=SYNCED, after=is_split_alike), [STAGE3, TP2, PP2]),
        (Run("DPO", lora=True, args=PRECOMPUTED), [STAGE3, PP2]),
    )


@pytest.mark.wide
def test_a_pipeline_beside_sharding():
    assert_all_match(*[(Run(method), [STAGE3 | PP2]) for method in ("DPO", "GRPO")], ranks=4)


@pytest.mark.trl_matrix
def test_split_heads_beside_a_pipeline():
    assert_all_match(*[(Run(method), [TP2 | PP2]) for method in ("DPO", "ORPO", "GKD", "Distillation")], ranks=4)


class GeneratesAgain:
    """As with tools, only some replicas call `generate` a second time."""

    def _generate_single_turn(self, *args, **kwargs):
        if self.accelerator.process_index == 0:
            super()._generate_single_turn(*args, **kwargs)
        return super()._generate_single_turn(*args, **kwargs)


def rollout(prompts, trainer):
    ids, *_ = trainer._tokenize_prompts(prompts)
    return {
        "prompt_ids": ids,
        "completion_ids": generate_turn(trainer, ids, 2),
        "logprobs": None,
    }


def other_reference(models):
    """With the policy as its own reference, the first rewards tie, and rounding decides the logged accuracy."""
    return {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(f"{models}/teacher")}


def two_teachers(models):
    rows = rows_for("Distillation", 16).add_column("teacher_id", ["a"] * 13 + ["b"] * 3)
    teachers = {"a": f"{models}/teacher", "b": f"{models}/policy"}
    return {"teacher_model": teachers, "train_dataset": rows, "eval_dataset": rows.select(range(10, 16))}


@pytest.mark.trl_matrix
@pytest.mark.parametrize(
    ("run", "layouts"),
    [
        (Run("DPO", args=PRECOMPUTED, extras=other_reference), [STAGE2, TP2, PP2]),
        (Run("DPO", args=SYNCED), [STAGE2]),
        (Run("SFT", policy="mixture", args={"router_aux_loss_coef": 0.5}), [PP2]),
        (Run("DPO", policy="mixture", args={"router_aux_loss_coef": 0.5}), [PP2]),
        (Run("GRPO", args={"num_iterations": 2, "ds3_gather_for_generation": False}), [STAGE3]),
        (Run("KTO", lora=True, args=PRECOMPUTED), [STAGE2, TP2]),
        (Run("KTO", args={"loss_type": "apo_zero_unpaired"}), [PP2]),
        (Run("GRPO", args=SYNCED | {"loss_type": "grpo", "num_iterations": 2}), [STAGE3, TP2]),
        (Run("GRPO", args={"loss_type": "dr_grpo", "steps_per_generation": 2}), [STAGE2]),
        (Run("GRPO", mixin=GeneratesAgain, extras=lambda _: {"rollout_func": rollout}), [STAGE2, STAGE3]),
        (Run("GKD", args={"lmbda": 0.5, "seq_kd": True}, samples=True), [TP2, PP2]),
        (Run("GKD", args={"lmbda": 0.0, "seq_kd": True}), [STAGE2, STAGE3]),
        (Run("GRPO", samples=True, args={"steps_per_generation": 8}), [TP2]),
        (Run("Distillation", extras=two_teachers), [STAGE3]),
    ],
    ids=lambda value: getattr(value, "method", ""),
)
def test_other_settings(run, layouts):
    assert_all_match((run, layouts))


@pytest.mark.trl_matrix
def test_the_generation_batch_outlives_the_planners_choice(tmp_path):
    def sizes():
        from trainer_ext.trl import GRPOConfig, GRPOTrainer

        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            args = GRPOConfig(str(tmp_path), **TRAINING, **TP2, auto_parallel=True, num_generations=2, bf16=False)
            trainer = GRPOTrainer(f"{models}/policy", reward, args, rows_for("GRPO", 8))
            return args.generation_batch_size, args.world_size, len(next(iter(trainer.get_train_dataloader())))

    assert run_ranks(2, sizes) == [(4, 1, 4)] * 2


def test_what_a_layout_would_change_is_refused(tmp_path):
    def attempts():
        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            return [
                run.attempt(layout, models, str(tmp_path))
                for run, layout in [
                    (Run("SFT", args={"activation_offloading": True}), PP2),
                    (Run("RLOO", args={"per_device_eval_batch_size": 3}), {}),
                ]
            ]

    refusals, others = run_ranks(2, attempts)
    assert refusals == others
    assert "a pipeline has several in flight" in refusals[0]
    assert "a multiple of 2" in refusals[1]


def test_the_module_has_the_tables_classes_and_the_rest_of_trl(tmp_path):
    def check():
        import trl

        import trainer_ext.trl

        assert sorted(trainer_ext.trl.__all__) == sorted(m + kind for m in TABLE for kind in ("Config", "Trainer"))
        assert trainer_ext.trl.TrlParser is trl.TrlParser
        parser = trl.TrlParser(trainer_ext.trl.GRPOConfig)
        flags = f"--output_dir {tmp_path} --bf16 false --tensor_parallel_degree 2 --per_device_train_batch_size 8"
        (args,) = pickle.loads(pickle.dumps(parser.parse_args_and_config(flags.split())))
        return type(args) is trainer_ext.trl.GRPOConfig, args.generation_batch_size, args.learning_rate

    assert run_ranks(2, check) == [(True, 8, 1e-6)] * 2


@pytest.mark.wide
def test_a_trainer_that_we_dont_know_runs_as_a_users_would():
    assert_all_match((Run("CPO", num_rows=16), [{}, STAGE3, TP2, PP2]))


@pytest.mark.wide
def test_a_trainer_that_sends_vllm_its_own_weights_is_not_split(tmp_path):
    def build():
        import trainer_ext.trl
        from trainer_ext.upstream.trl_rules import TrlRules

        # Its constructor would wait for a server.
        trainer = object.__new__(trainer_ext.trl.AsyncGRPOTrainer)
        trainer.args = trainer_ext.trl.AsyncGRPOConfig(str(tmp_path), use_cpu=True, bf16=False)
        return [TrlRules(trainer).refused_settings(Layout(**{axis: 2})) for axis in ("data", "tensor")]

    (([], [problem]),) = run_ranks(1, build)
    assert "parts of the weights" in problem
