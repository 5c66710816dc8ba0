"""`train_sampling_strategy="batch_rebalance"` makes one process's micro-batches on every layout."""

import random

import pytest
import transformers
from parity import PP2, STAGE3, TP2, assert_matches_reference, family, on_ranks, text_rows

from trainer_ext.training.data.rebalance import balanced_order

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler"), reason="this transformers has no such sampler"
)
# Two epochs, each of which ends with a step that has fewer rows than micro-batches.
ARGS = {"train_sampling_strategy": "batch_rebalance", "max_steps": 6}
SCRIPT = family("llama", num_hidden_layers=2).but(rows=text_rows(19, lengths=(3, 40)), args=ARGS)


def test_every_micro_batch_is_dealt_once_and_no_replica_is_ahead_by_more_than_their_spread():
    source = random.Random(0)
    for _ in range(200):
        num_replicas = source.randint(1, 8)
        costs = [source.randint(1, 100) for _ in range(num_replicas * source.randint(1, 5))]
        order = balanced_order(costs, num_replicas)
        assert sorted(order) == list(range(len(costs)))
        loads = [sum(costs[index] for index in order[replica::num_replicas]) for replica in range(num_replicas)]
        assert max(loads) - min(loads) <= max(costs) - min(costs)
    assert balanced_order([9, 1, 8, 2], 2) == [0, 2, 1, 3]


@pytest.mark.parity
def test_it_trains_as_one_process_does():
    assert_matches_reference(SCRIPT, {}, TP2)


@pytest.mark.wide
def test_it_does_with_sharding_and_pipelines_and_resumes():
    def stop_and_resume(trainer):
        trainer.train()
        return trainer.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-4").global_step

    resuming = SCRIPT.but(args=ARGS | {"save_strategy": "steps", "save_steps": 4}, run=stop_and_resume)
    assert_matches_reference(resuming, STAGE3, STAGE3 | PP2, ranks=4)


def test_replicas_get_like_numbers_of_real_tokens():
    def tokens_in_first_step(trainer):
        return [int(batch["attention_mask"].sum()) for batch in trainer.get_train_dataloader()][:2]

    (first, second), (third, fourth) = on_ranks(SCRIPT, {}, tokens_in_first_step)
    assert first >= third >= fourth >= second and first > second
