"""Generation through any door, while the replicas finish at different lengths."""

import tempfile

import pytest
import torch
import transformers
from parity import (
    PP2,
    STAGE2,
    STAGE3,
    TP2,
    TRAINING,
    Script,
    assert_alike,
    assert_matches_reference,
    on_ranks,
    tiny_model,
)
from ranks import DEVICE, run_ranks

import trainer_ext
from trainer_ext.training import generation

pytestmark = pytest.mark.parity

BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 44, "decoder_ffn_dim": 44}


def use_room(num_bytes):
    """Without room for the weights, replicas that have finished go on running forwards."""
    generation.free_bytes = lambda device: num_bytes


class EndsByRow(transformers.LogitsProcessor):
    def note_row(self, encoder, args, kwargs):
        self.length = 2 + int(kwargs["input_ids"][0, 0]) % 5

    def __call__(self, input_ids, scores):
        scores[:, 2] = 100 if input_ids.shape[1] >= self.length else -100
        return scores


def test_seq2seq_trainer():
    class Mixed(trainer_ext.AutoParallelTrainer, transformers.Seq2SeqTrainer): ...

    class Args(trainer_ext.AutoParallelArguments, transformers.Seq2SeqTrainingArguments): ...

    def predict(trainer_class, args_class, layout, room=0):
        use_room(room)
        model = tiny_model("bart", "Seq2SeqLM", init_std=0.5, **BART)
        model.generation_config.forced_eos_token_id = None
        ending = EndsByRow()
        model.get_encoder().register_forward_pre_hook(ending.note_row, with_kwargs=True)
        rows = [{"input_ids": [20 + i, 5, 60 - i], "labels": [9, 2]} for i in range(7)]
        with tempfile.TemporaryDirectory() as folder:
            settings = TRAINING | {"per_device_eval_batch_size": 1, "predict_with_generate": True}
            trainer = trainer_class(model, args_class(folder, **settings, **layout))
            options = {"max_length": 12, "logits_processor": [ending]}
            return [trainer.predict(rows, num_beams=beams, **options).predictions for beams in (1, 2)]

    (want,) = run_ranks(1, predict, transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments, {})
    lengths = (want[0] > 0).sum(1)
    assert all(lengths[0:6:2] != lengths[1::2])
    for got in run_ranks(2, lambda: [predict(Mixed, Args, *each) for each in ((STAGE3, 0), (STAGE3, 2**40), (PP2, 0))]):
        assert_alike(got, [want] * 3)


@pytest.mark.parametrize(
    ("cases", "ranks"),
    [([(STAGE2, 0), (STAGE3, 0), (STAGE3, 2**40)], 2), ([(STAGE3 | TP2, 0), (STAGE3 | PP2, 2**40)], 4)],
    ids=["sharding", "with others"],
)
def test_model_generate_in_a_callback(cases, ranks):
    def train(layout, room, replicas):
        use_room(room)
        texts = []

        class Samples(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, model, **kwargs):
                for replica in replicas or [args.dataset_rank]:
                    prompt = torch.tensor([[5 + replica, 6]], device=DEVICE)
                    texts.append(model.generate(prompt, max_new_tokens=2 + 3 * replica, eos_token_id=-1).tolist())

        script = Script(lambda: tiny_model(num_hidden_layers=2, lora={}), extras={"callbacks": [Samples]})
        with tempfile.TemporaryDirectory() as folder:
            trainer = script.trainer(layout, folder)
            return trainer.train().training_loss, texts, getattr(trainer.args, "dataset_rank", 0)

    ((loss, want, _),) = run_ranks(1, train, None, 0, [0, 1])
    for results in run_ranks(ranks, lambda: [train(*case, None) for case in cases]):
        for got_loss, texts, replica in results:
            assert (got_loss, texts) == (pytest.approx(loss, rel=1e-5), want[replica::2])


def test_the_ranks_of_a_replica_sample_alike():
    def sample(trainer):
        torch.manual_seed(torch.distributed.get_rank())
        return trainer.model.generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=6, do_sample=True).tolist()

    first, second = on_ranks(Script(), TP2, sample)
    assert first == second


def test_training_goes_on_after_generating_in_inference_mode():
    def run(trainer):
        with torch.inference_mode():
            text = trainer.model.generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=2).tolist()
        return text, trainer.train().training_loss

    assert_matches_reference(Script(run=run, args={"max_steps": 1}), STAGE3)


def test_generating_on_one_rank_alone_is_an_error():
    class Samples(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, model, **kwargs):
            if state.is_world_process_zero:
                model.generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=2)

    def train(trainer):
        with pytest.raises((ValueError, RuntimeError)) as caught:
            trainer.train()
        return str(caught.value)

    script = Script(args={"max_steps": 1}, extras={"callbacks": [Samples]})
    for message in on_ranks(script, STAGE3 | {"absent_rank_timeout": 5}, train):
        assert "All ranks must call generate" in message
