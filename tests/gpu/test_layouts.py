"""Each kind of parallelism on the pretend GPU, against the upstream `Trainer` on the CPU.

`run_ranks` fails on whatever the pretend GPU finds. These tests also hold the waits and the kernels of a step.
"""

import functools

import pretend_gpu
import pytest
import torch
import transformers
from kernel_calls import FAST_KERNELS, counting_kernel_calls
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
    assert_alike,
    assert_same_updates,
    family,
    text_rows,
)
from ranks import run_ranks

pytest.importorskip("triton")

# Where the host may wait for the device in a step, and why. Any other wait fails a test.
KNOWN_WAITS = {
    "accelerate/utils/operations.py:send_to_device": "upstream's loader copies a batch with a blocking call",
    "transformers/trainer.py:Trainer._maybe_log_save_evaluate": "logging reads the loss and the norm",
    "transformers/trainer.py:Trainer.store_flos": "logging sums the arithmetic over the ranks",
    "transformers/trainer_pt_utils.py:distributed_broadcast_scalars": "the same sum",
    "trainer_ext/checkpoints/mixins/divergence.py:DivergenceGuard._check_gradient_norm": "logging checks the loss",
}
KNOWN_WAITS_OF_EXPERTS = {
    "strategies/expert/exchange.py:share_counts": "an all-to-all needs its sizes on the host",
    "strategies/expert/grouped.py:_Grouped.forward": "in fp32, torch's grouped product reads its offsets",
    "strategies/expert/grouped.py:_Grouped.backward": "likewise",
    "strategies/expert/grouped.py:_accumulate": "likewise",
    "transformers/integrations/moe.py:_grouped_mm": "likewise, under tensor parallelism",
    "trainer_ext/model/parallel_model.py:ParallelModel.backward": "autograd's backward of that",
}
KNOWN_WAITS_OF_OFFLOAD = {
    "fsdp/_fully_shard/_fsdp_param_group.py:FSDPParamGroup.finalize_backward": "the gradients must have arrived",
    "strategies/parameters/gradient_sync.py:gradient_norm": "norms that the host took go to the device",
    "strategies/parameters/gradient_sync.py:clip_gradients": "the host needs the factor for its gradients",
    "trainer_ext/training/optimizers/fitting.py:SharedGradScaler._unscale_grads_": "and fp16's loss scale",
    "strategies/offload/link.py:HostLink.synchronize": "the updated state must have arrived",
}

EP2 = {"expert_parallel_degree": 2}
OFFLOAD = {"offload": "optimizer,parameters,activations"}
BF16 = {"bf16": True}
CLIPPED_ADAMW = ADAMW | {"max_grad_norm": 0.5, "adam_epsilon": 0.1}
EXPERTS = {"num_local_experts": 4, "num_hidden_layers": 2, "intermediate_size": 48}


def schedule(name, num_chunks=1):
    return PP2 | {"pipeline_schedule_mode": name, "virtual_pp_degree": num_chunks}


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    return transformers.ResNetForImageClassification(config)


def images():
    pixels = torch.randn(16, 3, 16, 75, generator=torch.Generator().manual_seed(0))
    return [{"pixel_values": each, "labels": index % 3} for index, each in enumerate(pixels)]


SMALL = family("llama", num_hidden_layers=2)
# Each with its tolerance, and the kernels that it must call.
SCRIPTS = {
    "llama": (SMALL.but(args=BF16), 1e-2, FAST_KERNELS),
    "deeper": (family("llama", tie_word_embeddings=True).but(args=BF16), 1e-2, FAST_KERNELS),
    "adamw": (SMALL.but(args=BF16 | CLIPPED_ADAMW), 1e-2, FAST_KERNELS),
    "fp16": (SMALL.but(args={"fp16": True} | CLIPPED_ADAMW), 1e-2, FAST_KERNELS),
    "fp32": (SMALL, 2e-4, set()),
    "adafactor": (SMALL.but(args={"optim": "adafactor", "learning_rate": 0.01}), 1e-3, set()),
    "lora": (family("llama", lora={"target_modules": "all-linear"}).but(args=BF16), 1e-2, FAST_KERNELS),
    "experts": (family("mixtral", **EXPERTS), 2e-4, {"grouped product"}),
    "resnet": (Script(resnet, images(), extras={"data_collator": transformers.default_data_collator}), 2e-4, set()),
}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A script's outcome and folder."""

    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        (outcome,) = run_ranks(1, SCRIPTS[name][0].outcome, None, folder, device="cpu")
        return outcome, folder

    return run


class WaitsOfAStep(transformers.TrainerCallback):
    """From the end of the first step on, since that one also sets things up."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.before = pretend_gpu.waits()
        self.waits = pretend_gpu.waits() - self.before


def train_and_watch(script, layout, folder):
    """The script's outcome, the places that waited, and the kernels that were called."""
    watcher = WaitsOfAStep()
    kernels = set()

    def run(trainer):
        trainer.add_callback(watcher)
        with counting_kernel_calls() as calls:
            loss = trainer.train().training_loss
        kernels.update(calls)
        return loss

    return script.but(run=run).outcome(layout, folder), set(watcher.waits), kernels


def case(name, script, layout, num_ranks=2, is_wide=False):
    return pytest.param(script, layout, num_ranks, id=name, marks=[pytest.mark.wide] * is_wide)


wide_case = functools.partial(case, is_wide=True)


@pytest.mark.parametrize(
    ("name", "layout", "num_ranks"),
    [
        case("one process", "llama", {}, 1),
        case("data", "llama", {}),
        case("stage 1", "llama", STAGE1),
        case("stage 2", "llama", STAGE2),
        case("stage 3", "llama", STAGE3),
        case("tensor", "llama", TP2),
        case("sequence", "llama", SP2),
        case("context", "llama", CP2),
        case("experts", "experts", EP2),
        case("1F1B", "deeper", schedule("1F1B")),
        case("ZBV", "deeper", schedule("ZBV", 2)),
        case("strips", "resnet", TP2),
        case("offload", "adamw", OFFLOAD, 1),
        case("offload at stage 3", "adamw", STAGE3 | OFFLOAD),
        wide_case("fp32 context", "fp32", CP2),
        wide_case("fp16", "fp16", STAGE3 | OFFLOAD),
        *(wide_case(name, "deeper", schedule(name)) for name in ("FThenB", "Eager1F1B", "ZBH1")),
        *(wide_case(name, "deeper", schedule(name, 2)) for name in ("VPP", "ZBVPP")),
        wide_case("selective recomputation", "llama", SP2 | {"recompute": "selective"}),
        wide_case("checkpointing", "llama", STAGE3 | {"activation_checkpointing": True}),
        wide_case("padding kept", "llama", {"skip_padding": False}, 1),
        wide_case("lora", "lora", STAGE3),
        wide_case("offloaded adafactor", "adafactor", STAGE3 | OFFLOAD),
        wide_case("offloaded pipeline", "adamw", schedule("ZBH1") | OFFLOAD),
        wide_case("offloaded experts", "experts", EP2 | OFFLOAD),
        wide_case("experts by tensor", "experts", TP2),
        wide_case("sharded experts", "experts", EP2 | STAGE3, 4),
        wide_case("sharded pipeline", "deeper", schedule("ZBV", 2) | STAGE3, 4),
        wide_case("sequence and context", "llama", SP2 | CP2, 4),
        wide_case("sequence and pipeline", "deeper", SP2 | PP2, 4),
    ],
)
def test_it_trains_as_its_reference(reference, name, layout, num_ranks, tmp_path):
    script, tolerance, kernels = SCRIPTS[name]
    want, reference_folder = reference(name)
    ranks = run_ranks(num_ranks, train_and_watch, script, layout, tmp_path, device="pretend")
    outcomes, waits, called = zip(*ranks, strict=True)
    assert_alike(outcomes, [want] * num_ranks, tolerance)
    assert_same_updates(tmp_path, reference_folder, 5 * tolerance)
    assert set().union(*called) == kernels
    new_waits = set().union(*waits) - KNOWN_WAITS.keys()
    if name == "experts":
        new_waits -= KNOWN_WAITS_OF_EXPERTS.keys()
    if "offload" in layout:
        new_waits -= KNOWN_WAITS_OF_OFFLOAD.keys()
    assert not new_waits, f"The host waits for the device in {sorted(new_waits)}"


def test_a_needless_wait_is_not_among_the_known_ones(tmp_path):
    def train():
        from strategies.ops import cross_entropy

        scaled = cross_entropy._scaled
        cross_entropy._scaled = lambda tensor, scale: scaled(tensor, scale) if scale else tensor * 0
        return train_and_watch(SMALL, {}, tmp_path)[1]

    (waits,) = run_ranks(1, train, device="pretend")
    (new,) = waits - KNOWN_WAITS.keys()
    assert new.startswith("test_layouts.py:test_a_needless_wait")


@pytest.mark.parametrize(
    ("saved_on", "resumed_on"),
    [
        (STAGE3 | OFFLOAD | {"async_save": True}, PP2),
        pytest.param(SP2, STAGE1 | {"offload": "optimizer"}, marks=pytest.mark.wide),
    ],
    ids=["from offload", "into offload"],
)
def test_a_run_that_evaluates_saves_and_resumes(saved_on, resumed_on, tmp_path):
    every_step = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    saving = SMALL.but(args=CLIPPED_ADAMW | every_step, extras={"eval_dataset": text_rows(3)})
    checkpoint = str(tmp_path / "saved" / "checkpoint-1")
    other_weights = family("llama", num_hidden_layers=2, seed=1).model
    resuming = saving.but(model=other_weights, run=lambda trainer: trainer.train(checkpoint).global_step)

    def save_and_resume():
        saving.outcome(saved_on, tmp_path / "saved")
        return resuming.outcome(resumed_on, tmp_path / "resumed")

    (want,) = run_ranks(1, saving.outcome, None, tmp_path / "twin", device="cpu")
    for outcome in run_ranks(2, save_and_resume, device="pretend"):
        assert_alike(outcome["logs"][:-1], want["logs"][:-1])  # the last has the mean loss since the resume
    assert_same_updates(tmp_path / "resumed", tmp_path / "twin", 1e-3)
