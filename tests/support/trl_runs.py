"""Short runs of TRL's trainers, on a layout and as they are in one process. Only ranks import TRL: it is slow."""

import functools
import importlib
import inspect
import sys
import tempfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from parity import TRAINING, VOCABULARY, assert_alike, assert_same_updates, tiny_model
from ranks import run_ranks

ONLINE = ("GRPO", "RLOO", "Distillation")
MIXED_BY_THE_USER = ("CPO",)
ENDS = list(range(2, 20))  # many, so that texts end at different lengths
SETTINGS = {
    "DPO": {"beta": 0.5},
    "KTO": {"beta": 0.5},
    "GKD": {"lmbda": 0.0},
    "GRPO": {"beta": 0.1, "num_generations": 2, "scale_rewards": "batch"},
    "RLOO": {"beta": 0.1, "num_generations": 2},
}


def save_models(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="w0", eos_token="w2")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    for name, settings in {
        "policy": {},
        "mixture": {"family": "mixtral", "num_local_experts": 3, "router_aux_loss_coef": 0.5},
        "learned_positions": {"family": "gpt2"},
        "teacher": {"seed": 1, "hidden_size": 16},
        "scorer": {"task": "SequenceClassification", "num_labels": 1},
    }.items():
        model = tiny_model(num_hidden_layers=2, **settings)
        if model.can_generate():
            model.generation_config.eos_token_id = ENDS
        model.save_pretrained(f"{folder}/{name}")
        tokenizer.save_pretrained(f"{folder}/{name}")


def rows_for(method, count):
    import datasets

    generator = np.random.default_rng(count)

    def text():
        return "".join(f"w{index} " for index in generator.integers(20, VOCABULARY, generator.integers(2, 6)))

    def row(index):
        if method == "GKD":
            return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}
        if method in ("SFT", "KTO"):
            return {"prompt": text(), "completion": text()} | ({"label": index % 3 > 0} if method == "KTO" else {})
        return {"prompt": text()} | ({} if method in ONLINE else {"chosen": text(), "rejected": text()})

    return datasets.Dataset.from_list([row(index) for index in range(count)])


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def generate_turn(trainer, prompt_ids, num_generations):
    """The completions. The method's other parameters differ between TRL's versions and trainers."""
    owner = next(cls for cls in reversed(type(trainer).__mro__) if "_generate_single_turn" in vars(cls))
    given = {"images": None, "multimodal_fields": {}, "num_generations": num_generations}
    names = inspect.signature(owner._generate_single_turn).parameters
    generated = trainer._generate_single_turn(prompt_ids, *(given[name] for name in names if name in given))
    return generated[0] if isinstance(generated, tuple) else generated


def follows_a_tool(args, kwargs):
    """Of a call of `_generate_single_turn`."""
    return kwargs.get("num_generations", args[-1]) == 1


class Greedy:
    """Replicas sample other texts than one process. So a group's prompts differ by a word, and nothing is sampled."""

    def _tokenize_prompts(self, prompts):
        ids, *others = super()._tokenize_prompts(prompts)
        return [[*row, word] for row, word in self._with_words(ids)], *others

    def _calculate_rewards(self, inputs, prompts, *others):
        """The scorer reads the word too. Whether it scores two equal texts alike is a matter of the last bit."""
        prompts = [f"{text}w{word} " for text, word in self._with_words(prompts)]
        return super()._calculate_rewards(inputs, prompts, *others)

    def _with_words(self, prompts):
        first, group = self.accelerator.process_index * len(prompts), getattr(self, "num_generations", 1)
        return [(prompt, 30 + (first + index) % group) for index, prompt in enumerate(prompts)]


def mixed(module, method):
    """This file, with the two classes that a user would write."""
    from trainer_ext import AutoParallelArguments, AutoParallelTrainer

    for name, ours in ((f"{method}Config", AutoParallelArguments), (f"{method}Trainer", AutoParallelTrainer)):
        globals()[name] = type(name, (ours, getattr(module, name)), {"__module__": __name__})
    return sys.modules[__name__]


@dataclass
class Run:
    method: str
    lora: bool = False
    args: dict = field(default_factory=dict)
    extras: Any = None  # a function from the models' folder to more arguments of the trainer
    samples: bool = False
    num_rows: int = 13  # the second step is short, and leaves a replica without a batch
    mixin: type | None = None
    policy: str = "policy"
    after: Any = None  # takes the trainer; what it returns is compared too

    def trainer(self, layout, models, folder):
        """TRL's own where `layout` is None."""
        import peft

        import trainer_ext.trl

        method, extras = self.method, {}
        home = f"trl.experimental.{method.lower()}" if method in ("ORPO", "GKD", *MIXED_BY_THE_USER) else "trl"
        module = importlib.import_module(home)
        if layout is not None:
            module = mixed(module, method) if method in MIXED_BY_THE_USER else trainer_ext.trl
        settings = TRAINING | {"bf16": False, "output_dir": folder, "pad_to_multiple_of": None}
        settings |= SETTINGS.get(method, {}) | ({"max_completion_length": 6} if method in ONLINE else {})
        config, cls = getattr(module, f"{method}Config"), getattr(module, f"{method}Trainer")
        settings = {name: value for name, value in settings.items() if name in config.__dataclass_fields__} | self.args
        replicas = 1 if layout is None else trainer_ext.AutoParallelArguments(**TRAINING, **layout).world_size
        if "steps_per_generation" in settings:
            settings["steps_per_generation"] //= replicas
        args = config(**settings, **layout or {}, gradient_accumulation_steps=4 // replicas)
        path = f"{models}/{'scorer' if method == 'Reward' else self.policy}"
        if self.lora:
            task = "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
            modules = ["q_proj", "v_proj", "down_proj"]
            extras["peft_config"] = peft.LoraConfig(
                task_type=task, r=2, target_modules=modules, init_lora_weights=False
            )
        if method in ("GKD", "Distillation"):
            extras["teacher_model"] = f"{models}/teacher"
        if method in ("GKD", "ORPO", "CPO"):
            extras["processing_class"] = transformers.AutoTokenizer.from_pretrained(path)
        if method in ("GRPO", "RLOO"):
            extras["reward_funcs"] = [reward, f"{models}/scorer"]
        mixins = [self.mixin] * bool(self.mixin) + [Greedy] * (method in ONLINE and not self.samples)
        cls = type("UsersTrainer", (*mixins, cls), {}) if mixins else cls
        # ORPO's metrics leave out rows of a step's full micro-batches where its last is short, in one process too.
        num_rows = self.num_rows + self.num_rows % 2 * (method == "ORPO")
        extras |= {"train_dataset": rows_for(method, num_rows), "eval_dataset": rows_for(method, 6)}
        trainer = cls(model=path, args=args, **extras | (self.extras(models) if self.extras else {}))
        trainer.remove_callback(transformers.PrinterCallback)
        if hasattr(trainer, "generation_config"):
            trainer.generation_config.do_sample = self.samples
            trainer.generation_config.max_new_tokens = 6
        return trainer

    def outcome(self, layout, models, folder):
        trainer = self.trainer(layout, models, folder)
        if layout is None:
            trainer.save_model(f"{folder}/start")
        trainer.train()
        trainer.evaluate()
        trainer.save_model(f"{folder}/end")
        timed = ("_runtime", "_per_second", "_time", "flos", "/computed_share")
        logs = [{k: v for k, v in log.items() if not k.endswith(timed)} for log in trainer.state.log_history]
        logs = [{k: v for k, v in log.items() if not k.startswith("experts/")} for log in logs]  # how evenly they work
        return {"logs": logs, "after": self.after and self.after(trainer)}

    def attempt(self, layout, models, folder):
        """The outcome, or the message of a refusal before the first update."""
        from trainer_ext import Refusal

        try:
            return self.outcome(layout, models, folder)
        except Refusal as refusal:
            return str(refusal)


def compare(cases, ranks=2, **device):
    """`cases` are pairs of a run and its layouts. For each layout: "yes" where it matches one process, or a refusal."""
    with tempfile.TemporaryDirectory() as root:

        def references():
            save_models(root)
            return [run.outcome(None, root, f"{root}/{i}/one") for i, (run, _) in enumerate(cases)]

        def on_layouts():
            return [
                [run.attempt(layout, root, f"{root}/{i}/{j}") for j, layout in enumerate(layouts)]
                for i, (run, layouts) in enumerate(cases)
            ]

        (wanted,) = run_ranks(1, references, limit_s=560, **device)
        everyones = run_ranks(ranks, on_layouts, limit_s=560, **device)
        verdict = functools.partial(_verdict, root, wanted, everyones)
        return [[verdict(run, i, j) for j in range(len(layouts))] for i, (run, layouts) in enumerate(cases)]


def _verdict(root, wanted, everyones, run, i, j):
    outcomes = [results[i][j] for results in everyones]
    if isinstance(outcomes[0], str):
        assert outcomes == outcomes[:1] * len(outcomes)
        return outcomes[0]
    try:
        for got in outcomes:
            assert_alike(got, wanted[i])
        assert_same_updates(f"{root}/{i}/{j}", f"{root}/{i}/one", 1e-3)
    except AssertionError as error:
        return f"{run.method} differs from one process: {error}"
    return "yes"


def assert_all_match(*cases, ranks=2, **device):
    verdicts = compare(cases, ranks, **device)
    assert verdicts == [["yes"] * len(layouts) for _, layouts in cases], verdicts


def local_size(model):
    """The elements of a model's parameters that this rank stores."""
    held = (parameter for parameter in model.parameters() if not parameter.is_meta)
    return sum(getattr(p, "to_local", functools.partial(torch.detach, p))().numel() for p in held)
