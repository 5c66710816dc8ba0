"""TRL's trainers on a mixture whose experts span the replicas."""

import pytest
from parity import STAGE3, tiny_model
from trl_runs import ENDS, Run, assert_all_match

pytestmark = pytest.mark.wide
EP2 = {"expert_parallel_degree": 2}


class OnMixture(Run):
    """The reference is a mixture too, and the teacher and the scorer are dense."""

    def outcome(self, layout, models, folder):
        if layout is None:
            policy = tiny_model("mixtral", num_hidden_layers=2, num_local_experts=4)
            policy.generation_config.eos_token_id = ENDS
            policy.save_pretrained(f"{models}/policy")
        outcome = super().outcome(layout, models, folder)
        return outcome | {"logs": [{k: v for k, v in log.items() if "experts/" not in k} for log in outcome["logs"]]}


@pytest.mark.parametrize("method", ["SFT", "DPO", "KTO", "GKD", "GRPO", "Distillation"])
def test_it_matches_one_process(method):
    assert_all_match((OnMixture(method), [EP2, *[EP2 | STAGE3] * (method == "GRPO")]))
