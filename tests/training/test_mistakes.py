"""Habits from other set-ups that would go wrong in silence."""

import datasets
import numpy as np
import pytest
import torch
import transformers
from datasets.distributed import split_dataset_by_node
from parity import (
    PP2,
    STAGE3,
    TP2,
    Script,
    Streamed,
    assert_matches_reference,
    collate,
    on_ranks,
    text_rows,
    tiny_model,
)
from ranks import run_ranks

from trainer_ext import AutoParallelArguments, Refusal

pytestmark = pytest.mark.parity


def test_data_that_is_split_by_rank_is_noticed(tmp_path):
    def attempts():
        rank, rows = AutoParallelArguments(tmp_path).process_index, text_rows()
        table, own_stream = datasets.Dataset.from_list(rows), Streamed(rows[rank::2])
        stream = split_dataset_by_node(table.to_iterable_dataset(num_shards=2), rank, 2)
        subset = torch.utils.data.Subset(rows, range(rank, 24, 2))
        cases = [(own_stream, {}), (stream, TP2), (split_dataset_by_node(table, rank, 2), {}), (subset, PP2)]
        cases += [(own_stream, TP2), (own_stream, PP2)]
        for data, layout in cases:
            trainer = Script(rows=data).trainer(layout, tmp_path)
            for attempt in (trainer.train, lambda: trainer.evaluate(data)):  # noqa: B023
                with pytest.raises(Refusal, match="no split_dataset_by_node"):
                    attempt()
            assert trainer.state.global_step == 0

    run_ranks(2, attempts)


def test_a_collator_with_its_own_generator_is_no_sign_of_split_data():
    def noisy(rows):
        return collate(rows) | {"noise": torch.tensor(np.random.default_rng().random())}

    script = Script(rows=Streamed(text_rows()), extras={"data_collator": noisy}, args={"max_steps": 1})
    first, second = on_ranks(script, TP2, lambda trainer: trainer.train().training_loss)
    assert first == second > 0


def test_a_layout_is_refused_by_a_trainer_that_would_ignore_it(tmp_path):
    def attempts():
        for cls, advice in ((transformers.Trainer, "Use AutoParallelTrainer"), (transformers.Seq2SeqTrainer, "MyTr")):
            with pytest.raises(Refusal, match=advice):
                cls(tiny_model(), AutoParallelArguments(tmp_path, **STAGE3))
        off = AutoParallelArguments(tmp_path, sharding="zero0", bf16_full_eval=True)
        assert (off.sharding, off.sharding_parallel_degree, off.data_parallel_degree) == (None, 1, 2)
        assert transformers.Trainer(tiny_model(), off).args is off

    run_ranks(2, attempts)


def test_neftune_draws_one_processs_noise_under_a_pipeline():
    interleaved = PP2 | {"pipeline_schedule_mode": "VPP", "virtual_pp_degree": 2}
    assert_matches_reference(Script(args={"neftune_noise_alpha": 15.0}), PP2, interleaved)
