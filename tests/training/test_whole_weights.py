"""Callbacks and overrides see the whole model's weights and gradients, on every layout."""

import contextlib
import copy
import functools
import gc
import math
import weakref

import pytest
import torch
import transformers
from parity import (
    ADAMW,
    CP2,
    PP2,
    SP2,
    STAGE1,
    STAGE3,
    TP2,
    Script,
    assert_matches_reference,
    assert_refused,
    compare_all,
    family,
    on_ranks,
    text_rows,
    tiny_model,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from trainer_ext import Refusal

pytestmark = pytest.mark.parity

small = functools.partial(tiny_model, num_hidden_layers=2)


def returning(callback):
    def run(trainer):
        trainer.add_callback(watcher := callback())
        watcher.seen = []
        trainer.train()
        return watcher.seen

    return Script(small, run=run, micro_batches=2)


class Measures(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        layer = model.model.layers[1]
        for weight in (layer.self_attn.k_proj.weight, layer.input_layernorm.weight, model.model.embed_tokens.weight):
            for each in (weight, weight.grad):
                values = [each.norm(), each.norm(1), each.data.norm(p=math.inf), torch.linalg.norm(each), each.sum()]
                values += [each.abs().max(), each.min(), (each**2).mean(), (each > 0).sum(), each.isnan().any()]
                values += [each.std(), each.view(-1)[7], each.detach().cpu().numpy().sum(), each.sum(0).sum()]
                self.seen.append([float(value) for value in values] + [each.numel(), *each.shape])
        self.seen.append(float(get_total_norm([each.grad for each in model.parameters()])))
        self.seen.append(model.num_parameters())

    def on_step_end(self, *_, model, **__):
        self.seen.append([each.grad is None for each in model.parameters()])


class Edits(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        self.seen.append(float(clip_grad_norm_(model.parameters(), 1.0)))
        clip_grad_value_(model.parameters(), 0.02)
        mlp = model.model.layers[0].mlp
        model.lm_head.weight.grad[:40] = 0
        mlp.down_proj.weight.grad[3].mul_(5)
        mlp.up_proj.weight.grad *= torch.arange(44, device=model.device)[:, None] % 3
        mlp.gate_proj.weight.grad = torch.sign(mlp.gate_proj.weight.grad) * mlp.gate_proj.weight.data / 10
        model.model.norm.weight.grad = None

    @torch.no_grad()
    def on_step_end(self, *_, model, **__):
        for weight in model.parameters():
            weight.mul_(1 / weight.norm().clamp(min=2) * 2)


class Averages(transformers.TrainerCallback):
    """Evaluates with a moving average, by swapping `.data`."""

    def on_train_begin(self, *_, model, **__):
        self.average = {name: each.data.clone() for name, each in model.named_parameters()}
        self.start = copy.deepcopy(model.state_dict())

    def on_step_end(self, *_, model, **__):
        kept = {}
        for name, weight in model.named_parameters():
            self.average[name] = 0.5 * self.average[name] + 0.5 * weight.data
            kept[name], weight.data = weight.data, self.average[name]
        self.seen.append(float(model.lm_head.weight.data.sum()))
        for name, weight in model.named_parameters():
            weight.data = kept[name]

    def on_train_end(self, *_, model, **__):
        self.seen.append([float((each - self.start[name]).norm()) for name, each in model.state_dict().items()])
        self.seen.append(self.average["model.layers.0.mlp.up_proj.weight"].cpu().tolist())


class ReadsMoments(transformers.TrainerCallback):
    def on_step_end(self, *_, model, optimizer, **__):
        self.seen.append([float(optimizer.state[each]["exp_avg"].norm()) for each in model.parameters()])


class LogsNorms:
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        if self.accelerator.sync_gradients:
            self.norm = float(sum(each.grad.square().sum() for each in model.parameters()).sqrt())
            self.accelerator.clip_grad_norm_(model.parameters(), 0.5)
        return loss

    def log(self, logs, *args, **kwargs):
        largest = max(float(each.abs().max()) for each in self.model.parameters())
        super().log(logs | {"norm": self.norm, "largest": largest}, *args, **kwargs)


class Adversarial:
    """Moves the embeddings along their gradient for a second pass."""

    def training_step(self, model, inputs, *args, **kwargs):
        loss = super().training_step(model, dict(inputs), *args, **kwargs)
        weight = model.get_input_embeddings().weight
        step = weight.grad / weight.grad.norm()
        weight.data.add_(step)
        super().training_step(model, inputs, *args, **kwargs)
        weight.data.sub_(step)
        return loss


class ScalesByFanIn:
    """And measures the weights once training is over."""

    def create_optimizer(self, *_, **__):
        weights = self.model.parameters()
        groups = [{"params": [each], "lr": 1 / each.shape[-1] / max(1, float(each.norm()))} for each in weights]
        self.optimizer = torch.optim.SGD(groups)
        return self.optimizer

    def train(self, *args, **kwargs):
        output = super().train(*args, **kwargs)
        return output._replace(training_loss=[float(each.norm()) for each in self.model.parameters()])


class SavesInItsOwnWay:
    """As sentence-transformers does."""

    def _save(self, output_dir=None, state_dict=None):
        self.model.model.save_pretrained(output_dir)
        torch.save(self.model.lm_head.weight, f"{output_dir}/head.pt")

    def _load_from_checkpoint(self, folder):
        self.model.model.load_state_dict(transformers.AutoModel.from_pretrained(folder).state_dict())
        self.model.lm_head.load_state_dict({"weight": torch.load(f"{folder}/head.pt")})


def with_metrics_of_weights(model):
    weight = model.model.layers[0].mlp.up_proj
    return {
        "preprocess_logits_for_metrics": lambda logits, _: logits[:, :1, 0] * model.lm_head.weight.data.max(),
        "compute_metrics": lambda found: {"norm": float(weight.weight.norm()), "sum": float(found.predictions.sum())},
        "eval_dataset": text_rows(4, seed=1),
    }


def bema():
    import trl

    class Bema(trl.BEMACallback):
        def on_train_end(self, *args, **kwargs):
            self.seen += [each.tolist() for each in self.running_model.parameters()]

    return Bema(update_freq=1)


CALLBACKS = {each.__name__: returning(each) for each in (Measures, Edits, Averages)}
OWN_STEPS = {"moments": returning(ReadsMoments).but(args=ADAMW), "logs": Script(small, mixin=LogsNorms)}
SCRIPTS = CALLBACKS | OWN_STEPS | {"bema": returning(bema), "adversarial": Script(small, mixin=Adversarial)}
LAYOUTS = {"data": {}, "stage1": STAGE1, "stage3": STAGE3, "tensor": TP2, "pipeline": PP2, "context": CP2}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.wide(but=["tensor", "pipeline"])
def test_code_between_steps_sees_the_whole_model(layout, tmp_path):
    compare_all(CALLBACKS | ({} if layout == "pipeline" else OWN_STEPS), [LAYOUTS[layout]], tmp_path, ranks=2)


@pytest.mark.wide
def test_metrics_see_the_whole_model():
    script = Script(small, extras=with_metrics_of_weights, args={"eval_strategy": "steps", "eval_steps": 1})
    assert_matches_reference(script, STAGE3, TP2, PP2)


@pytest.mark.wide
def test_on_several_axes_and_with_experts(tmp_path):
    compare_all(CALLBACKS, [STAGE3 | TP2, STAGE1 | PP2, TP2 | PP2], tmp_path / "dense", ranks=4)

    class Clips(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            self.seen.append(float(clip_grad_norm_(model.parameters(), 0.5)))

    mixture = returning(Clips).but(model=family("mixtral", num_hidden_layers=2, num_local_experts=4).model)
    experts = {"expert_parallel_degree": 2}
    compare_all({"mixture": mixture}, [experts, experts | STAGE3], tmp_path, ranks=2)


@pytest.mark.wide
def test_overrides_that_build_the_optimizer_save_and_load(tmp_path):
    def resume(trainer):
        trainer.train()
        return trainer.train(f"{trainer.args.output_dir}/checkpoint-1").training_loss

    saving = Script(small, mixin=SavesInItsOwnWay, run=resume, args={"save_strategy": "steps", "save_steps": 1})
    scripts = {"optimizer": Script(small, mixin=ScalesByFanIn), "saving": saving}
    compare_all(scripts, [{}, STAGE3, TP2, PP2], tmp_path, ranks=2)


@pytest.mark.wide
@pytest.mark.parametrize("layout", [STAGE1, STAGE3, SP2], ids=["stage1", "stage3", "sequence"])
def test_a_backward_outside_the_steps_is_refused_with_advice_that_works(layout):
    def gradients(trainer):
        trainer.train()
        ids = torch.tensor([[3, 4, 5, 6]], device=trainer.args.device)
        with pytest.raises(Refusal, match="gather_model"):
            trainer.model(input_ids=ids, labels=ids).loss.backward()
        whole = trainer.gather_model().to(ids.device)
        whole(input_ids=ids, labels=ids).loss.backward()
        return float(whole.lm_head.weight.grad.norm())

    first, second = on_ranks(Script(small, args={"max_steps": 1}), layout, gradients)
    assert first == second > 0


@pytest.mark.wide
def test_a_cache_may_be_copied_and_used_again_and_its_part_is_not_read():
    def continue_twice(trainer):
        model = trainer.model.eval()
        ids = torch.tensor([[3, 4, 5, 6]], device=trainer.args.device)
        cache = transformers.DynamicCache()
        text = model.generate(ids, past_key_values=cache, max_new_tokens=2, use_cache=True)
        is_split = trainer.args.world_size < trainer.accelerator.state.num_processes
        with pytest.raises(Refusal, match="reads a key-value cache") if is_split else contextlib.nullcontext():
            cache.layers[0].keys.norm()
        caches = copy.deepcopy(cache), cache
        trainer.train()
        return [model.generate(text, past_key_values=c, max_new_tokens=2, use_cache=True).tolist() for c in caches]

    assert_matches_reference(Script(small, run=continue_twice, args={"max_steps": 1}), TP2, PP2)


@pytest.mark.wide
def test_a_gathered_copy_is_not_kept_alive():
    def is_freed(trainer):
        class Copies(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                weight = trainer.gather_model().lm_head.weight
                self.seen = float(weight.norm()), weakref.ref(weight)

        trainer.add_callback(callback := Copies())
        trainer.train()
        gc.collect()
        return callback.seen[1]() is None

    assert on_ranks(Script(small, args={"max_steps": 1}), TP2, is_freed) == [True, True]


@pytest.mark.wide
def test_trls_moving_average(tmp_path):
    compare_all({"bema": SCRIPTS["bema"]}, [STAGE3, TP2, PP2], tmp_path, ranks=2)


@pytest.mark.wide
def test_a_step_may_use_each_micro_batchs_gradient_where_there_is_one_replica(tmp_path):
    compare_all({"adversarial": SCRIPTS["adversarial"]}, [TP2, CP2], tmp_path, ranks=2)
    assert_refused(SCRIPTS["adversarial"], {}, "weight.grad / weight.grad.norm()", "on_pre_optimizer_step")
    assert_refused(SCRIPTS["adversarial"].but(micro_batches=2), {}, "goes on at", "one replica")


@pytest.mark.wide
def test_a_loop_over_one_stages_optimizer_is_refused_with_advice_that_works():
    class Clips(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

    def train(trainer):
        with pytest.raises(Refusal, match=r"reads model.*Loop over model.parameters\(\)"):
            trainer.train()

    on_ranks(Script(small, extras={"callbacks": [Clips]}), PP2 | {"absent_rank_timeout": 2}, train)
