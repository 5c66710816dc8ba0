"""What TRL's trainers need for a large model: no rank reads a whole one, and none gathers its head."""

import functools
import pickle
import tempfile

import pytest
import torch
import transformers
from parity import PP2, SP2, STAGE3, TP2, TRAINING
from ranks import run_ranks
from trl_runs import ONLINE, Run, rows_for, save_models

from strategies.mesh.collectives import GlooGroup
from strategies.mesh.layout import split_evenly
from strategies.ops import functions, split_softmax
from strategies.ops.logits import Transform
from strategies.ops.products import LayerState, Products
from strategies.ops.weight_gradients import WeightGradients
from trainer_ext import AutoParallelArguments, Refusal
from trainer_ext.weights.lazy import LazyParameter

pytestmark = pytest.mark.parity
METHODS = ("SFT", "DPO", "KTO", "ORPO", "Reward", "GKD", "Distillation", "GRPO", "RLOO")


def with_models(function):
    def run():
        with tempfile.TemporaryDirectory() as models:
            save_models(models)
            return function(models)

    return run


@pytest.mark.wide(but=["few"])
@pytest.mark.parametrize(
    ("runs", "layout"),
    [
        ([Run("DPO", args={"precompute_ref_log_probs": True}), Run("GRPO")], STAGE3),
        ([Run(method, lora=method == "KTO") for method in METHODS], STAGE3),
        ([Run("DPO"), Run("Distillation")], PP2),
    ],
    ids=["few", "all", "pipeline"],
)
def test_no_rank_reads_a_whole_matrix_of_a_model_that_is_given_by_name(runs, layout, tmp_path):
    def build(models):
        whole = []
        load, read = transformers.PreTrainedModel.from_pretrained.__func__, LazyParameter.load

        def watched(cls, *args, **kwargs):
            model = load(cls, *args, **kwargs)
            whole.extend(name for name, weight in model.named_parameters() if not weight.is_meta)
            return model

        transformers.PreTrainedModel.from_pretrained = classmethod(watched)
        LazyParameter.load = lambda self: (whole.append(self.key), read(self))
        for run in runs:
            run.trainer(layout, models, str(tmp_path))
        return whole

    assert run_ranks(2, with_models(build)) == [[], []]


@pytest.mark.wide(but=["few"])
@pytest.mark.parametrize(
    ("methods", "layout"), [(["DPO"], TP2), (METHODS, TP2), (["SFT", "ORPO", "GKD"], SP2)], ids=["few", "all", "tokens"]
)
def test_no_loss_gathers_the_head_or_its_logits(methods, layout, tmp_path):
    def train(models):
        gathered = []
        join = functions._join

        def watched(group, part, dim, ranges):
            if ranges[-1].stop == trainer.model.config.vocab_size and not generating:
                gathered.append(method)
            return join(group, part, dim, ranges)

        def generate(original, *args, **kwargs):
            generating.append(True)
            try:
                return original(*args, **kwargs)
            finally:
                generating.clear()

        functions._join = watched
        generating = []
        for method in methods:
            trainer = Run(method, args={"max_steps": 1}).trainer(layout, models, str(tmp_path))
            if method in ONLINE:
                trainer.model.generate = functools.partial(generate, trainer.model.generate)
            trainer.train()
        return sorted(set(gathered))

    assert run_ranks(2, with_models(train)) == [[], []]


def test_sums_over_a_split_vocabulary_are_those_over_the_whole():
    def compare():
        torch.distributed.init_process_group("gloo")
        group = GlooGroup(torch.distributed.group.WORLD)
        products = Products(LayerState(WeightGradients(is_fused=False)), [], group)
        split_softmax.CHUNK_ELEMENTS = 48  # several chunks
        torch.manual_seed(0)
        ids = split_evenly(11, 2)[group.rank]
        own = slice(ids.start, ids.stop)
        inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, 5), (11, 5), (11,))]
        hidden, weight, bias = inputs
        targets, taught, factors = torch.randint(11, (9,)), torch.randn(9, 5), torch.randn(9)

        def split(rows):
            return split_softmax.SplitLogits.of(products, ids, rows, weight[own], bias[own], Transform(0.5, 3.0))

        def whole(rows):
            return (0.5 * (rows @ weight.T + bias)).tanh() * 3

        logits = whole(hidden)
        targets[:4] = logits.argmax(1)[:4]
        student, teacher = logits.log_softmax(1), whole(taught).log_softmax(1).detach()
        entropy = -(student.exp() * student).sum(1)
        scores = split_softmax.token_scores(split(hidden), 11, targets, split_softmax.TokenScores._fields)
        logged = (2 * student).logsumexp(1), logits.mean(1), logits.argmax(1) == targets
        torch.testing.assert_close(scores[2:], logged)

        def kl(one, other):
            return (one.exp() * (one - other)).sum(1)

        mixture = (0.75 * student.exp() + 0.25 * teacher.exp()).log()
        pairs = [(scores.log_probs, student[range(9), targets]), (scores.entropy, entropy)]
        mixed = 0.25 * kl(teacher, mixture) + 0.75 * kl(student, mixture)
        for beta, want in ((0, kl(teacher, student)), (1, kl(student, teacher)), (0.25, mixed)):
            divergence, got_entropy = split_softmax.divergence_and_entropy(split(hidden), split(taught), beta)
            torch.testing.assert_close(got_entropy, entropy)
            pairs.append((divergence, want))
        for got, want in pairs:
            torch.testing.assert_close(got, want)
            got, want = (torch.autograd.grad(each, inputs, factors, retain_graph=True) for each in (got, want))
            torch.testing.assert_close((got[0], got[1][own], got[2][own]), (want[0], want[1][own], want[2][own]))

    run_ranks(2, compare, device="cpu")


def test_our_trainers_take_plain_arguments_and_trls_name_the_import(tmp_path):
    def build(models):
        import trl

        import trainer_ext.trl

        settings = TRAINING | TP2 | {"output_dir": str(tmp_path), "bf16": False}
        plain = AutoParallelArguments(**settings, hub_token="made up")
        inputs = {"model": f"{models}/policy", "train_dataset": rows_for("SFT", 8)}
        for args in (plain, trainer_ext.trl.SFTConfig(**settings)):
            with pytest.raises(Refusal, match=r"`from trainer_ext\.trl import SFTTrainer`"):
                trl.SFTTrainer(args=args, **inputs)
        args = trainer_ext.trl.SFTTrainer(args=plain, **inputs).args
        assert type(pickle.loads(pickle.dumps(args))) is trainer_ext.trl.SFTConfig
        return args.tensor_parallel_degree, args.learning_rate, args.hub_token

    assert run_ranks(2, with_models(build)) == [(2, 0.1, "made up")] * 2
