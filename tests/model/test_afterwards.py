"""What users do with a model after training is right, or the refusal names a call that is."""

import copy
import functools
import io

import pytest
import torch
import transformers
from parity import PP2, STAGE3, TP2, Script, assert_matches_reference, saved_weights, text_rows, tiny_model
from ranks import run_ranks
from torch.nn.utils import prune

from trainer_ext import Refusal

pytestmark = pytest.mark.parity

ONE_STEP = {"max_steps": 1}
COMPILED = {"torch_compile": True, "torch_compile_backend": "eager"}


def test_every_rank_gets_the_whole_state_dict_and_can_fill_a_copy():
    model = functools.partial(tiny_model, tie_word_embeddings=True, num_key_value_heads=1)

    def run(trainer):
        trainer.train()
        state, other = trainer.accelerator.get_state_dict(trainer.model), model(seed=1)
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        other.load_state_dict(state)
        folder = f"{trainer.args.output_dir}/by-hand"
        trainer.model.save_pretrained(folder, state_dict=dict(state))
        trainer.accelerator.wait_for_everyone()
        return (
            other.state_dict(),
            saved_weights(folder),
            dict(trainer.accelerator.get_state_dict(trainer.model.lm_head)),
        )

    assert_matches_reference(Script(model, args=ONE_STEP, run=run), STAGE3 | TP2, TP2 | PP2, ranks=4)


@pytest.mark.wide
def test_the_advice_for_merging_gives_one_processs_model():
    def run(trainer):
        trainer.train()
        model = trainer.model
        if getattr(model, "_is_split", False):
            for name in ("merge_and_unload", "merge_adapter", "unload"):
                with pytest.raises(Refusal, match=rf"trainer\.gather_model\(\)\.{name}"):
                    getattr(model, name)()
            model = trainer.gather_model()
        merged = copy.deepcopy(model).merge_and_unload().state_dict()
        return {name: tensor for name, tensor in merged.items() if tensor.ndim == 2}

    model = functools.partial(tiny_model, lora={"target_modules": ["q_proj", "o_proj"], "modules_to_save": ["lm_head"]})
    assert_matches_reference(Script(model, args=ONE_STEP, run=run), {}, STAGE3, TP2, PP2)


def test_a_part_is_never_handed_out_as_the_model(tmp_path):
    def attempts():
        for layout in (STAGE3, TP2, PP2):
            model = Script().trainer(layout, tmp_path).model
            for attempt in (copy.deepcopy, lambda m: torch.save(m, io.BytesIO()), lambda m: copy.deepcopy(m.model)):
                with pytest.raises(Refusal, match="gather_model"):
                    attempt(model)
            with pytest.raises(Refusal, match="save_model"):
                model.save_pretrained(tmp_path, state_dict=dict(model.named_parameters()))
            if layout is not STAGE3:
                with pytest.raises(Refusal, match=r"accelerator\.get_state_dict"):
                    model.state_dict()

    run_ranks(2, attempts)


@pytest.mark.parametrize("settings", [{}, {"recompute": "selective"}, COMPILED], ids=["plain", "recompute", "compile"])
def test_a_model_that_is_not_split_is_ordinary_outside_the_steps(settings, tmp_path):
    def attributes(model):
        return [
            {name: id(value) for name, value in vars(module).items() if callable(value)} for module in model.modules()
        ]

    def train():
        model, seen = tiny_model(num_hidden_layers=1), []
        layer = model.model.layers[0]
        layer.forward = functools.partial(type(layer).forward, layer)  # the user's own
        before = attributes(model)

        class Looks(transformers.TrainerCallback):
            def on_substep_end(self, *_, **__):
                seen.append(attributes(model))

        for layout in (settings, {}):
            script = Script(lambda: model, text_rows(lengths=(6, 7)), ONE_STEP, extras={"callbacks": [Looks]})
            trainer = script.trainer(layout, tmp_path)
            trainer.train()
            assert "forward" in trainer._get_parallel().split.patches.table()
        assert seen and all(each == before for each in [*seen, attributes(model)])

    run_ranks(1, train)


@pytest.mark.parametrize("event", ["on_step_begin", "on_step_end"])
def test_a_callback_may_prune(event):
    def prune_more(self, args, state, control, model, **_):
        prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.2)

    pruning = type("Pruning", (transformers.TrainerCallback,), {event: prune_more})

    def run(trainer):
        trainer.train()
        prune.remove(trainer.model.model.layers[0].mlp.up_proj, "weight")

    assert_matches_reference(Script(extras={"callbacks": [pruning]}, run=run), {})
