"""`check`: it passes what is right, and names what is wrong."""

import pytest
import torch
import transformers
from parity import PP2, SP2, STAGE2, TP2, tiny_model
from ranks import run_ranks

import trainer_ext
from trainer_ext import AutoParallelTrainer, ColumnLinear, check, cli
from trainer_ext.checking import scripts, trial
from trainer_ext.planner.models import build, shrink

BATCH = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


@pytest.fixture
def forked(monkeypatch):
    """Fresh interpreters would spend the test importing."""

    def launch(function, *args, nproc):
        return run_ranks(nproc, function, *args)

    for module in (trial, scripts):
        monkeypatch.setattr(module, "launch", launch)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-70b")
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, max_position_embeddings=8192).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(("config", "layout"), [(transformers.GPT2Config(), PP2), (transformers.Qwen3Config(), SP2)])
@pytest.mark.wide(but=["config1"])
def test_a_right_layout_agrees(forked, config, layout):
    verdict = check(config, BATCH | layout | {"bf16": True}, nproc=2)
    assert verdict.agrees, verdict
    assert verdict.num_steps == 3
    assert "agrees with one process" in repr(verdict)


@pytest.mark.wide
def test_a_plug_in_with_a_wrong_gradient_is_caught():
    """Through real launches, which must carry the plug-in."""

    @trainer_ext.register("layer", "faulty_column")
    class FaultyColumn(ColumnLinear):
        """Its outputs, and so the first loss, are right. Its weight's gradient is 1% too large."""

        def __init__(self, module, context):
            super().__init__(module, context)
            module.weight.register_hook(lambda gradient: gradient * 1.01)

    styles = {f"layers.*.mlp.{name}_proj": style for name, style in (("gate", "column"), ("down", "row"))}
    verdict = check(tiny_model(), BATCH | TP2, nproc=2, tensor_plan=styles | {"layers.*.mlp.up_proj": "faulty_column"})
    assert not verdict
    assert verdict.first_difference == "model.layers.3.mlp.up_proj.weight"
    assert "step 1, on rank 0: the gradient of model.layers.3.mlp.up_proj.weight" in repr(verdict)
    in_first_step = {each.name for each in verdict.differences if each[:2] == (1, "gradient")}
    assert in_first_step == {f"model.layers.{index}.mlp.up_proj.weight" for index in range(4)}


def test_a_subclass_that_counts_processes_is_caught(forked):
    class Scaled(AutoParallelTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.args.world_size

    verdict = check(tiny_model(), BATCH | STAGE2, nproc=2, trainer_class=Scaled)
    assert verdict.first_difference == "lm_head.weight"


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text", "phi3", "gpt_neox", "gptj", "opt"])
def test_a_shrunk_model_is_small_and_keeps_its_heads(family):
    config = transformers.AutoConfig.for_model(family)
    model = build(shrink(config, 8, 263))
    with torch.device("meta"):
        assert model.num_parameters() < build(config).num_parameters() / 100
    assert (model.config.num_attention_heads, model.config.num_hidden_layers) == (config.num_attention_heads, 8)
    ids = torch.arange(20)[None]
    assert torch.equal(*(model.train()(input_ids=ids).logits for _ in range(2)))


def test_a_model_that_cannot_be_shrunk_is_refused(tmp_path):
    transformers.ResNetConfig().save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="Build a small model yourself"):
        cli.main(["check", "resnet", f"--model_name_or_path={tmp_path}"])


@pytest.mark.wide
def test_the_command_runs_a_recipes_own_script(forked, llama_70b, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(60)))
    flags = [f"--model_name_or_path={llama_70b}", f"--train_file={tmp_path / 'rows.txt'}", "--max_length=32"]
    with pytest.raises(SystemExit) as stop:
        cli.main(["check", "llama-lora", *flags, "--sharding=stage3"])
    assert stop.value.code == 0
    assert "gradients and updates of 84 tensors" in capsys.readouterr().out  # two for each of 6 x 7 adapters
    assert not (tmp_path / "out").exists()


@pytest.mark.wide
def test_llama_3_70b_dry_runs_for_1024_ranks(forked, llama_70b, tmp_path, capsys):
    (tmp_path / "rows.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(60)))
    flags = [f"--model_name_or_path={llama_70b}", f"--train_file={tmp_path / 'rows.txt'}"]
    cli.main(["check", "llama3-70b", *flags, "--global_batch_size=768", "--dry-run", "--world-size=1024"])
    lines = capsys.readouterr().out.splitlines()
    assert "70,553,706,496 parameters" in lines[0]
    rows = [dict(zip(lines[2].split(), line.split(), strict=False)) for line in lines[3:6]]
    assert [(row["rank"], row["pipeline"]) for row in rows] == [("0", "0"), ("644", "2"), ("1023", "3")]
    layer = (8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) // 8 + 2 * 8192) // 32
    ends = [128256 * 8192 // 8 // 32, 0, (128256 * 8192 // 8 + 8192) // 32]
    for row, end in zip(rows, ends, strict=True):
        first, last = map(int, row["layers"].split("-"))
        assert int(row["parameters"].replace(",", "")) == (last - first + 1) * layer + end
    assert "With 24 micro-batches, 1F1B is complete and free of deadlock" in lines[7]


@pytest.mark.wide
@pytest.mark.parametrize(("sharding", "verdict"), [("stage3", "That fits"), ("none", "That WILL NOT FIT")])
def test_a_dry_run_of_dpo_on_70b_says_whether_it_fits(forked, llama_70b, capsys, sharding, verdict):
    flags = f"--model_name_or_path={llama_70b} --max_length=2048 --per_device_train_batch_size=1 --bf16=true"
    flags += f" --activation_checkpointing=true --dtype=bfloat16 --sharding={sharding}"
    cli.main(["check", "dpo", *flags.split(), "--dry-run", "--world-size=8"])
    output = capsys.readouterr().out
    assert verdict in output and "2 rows for each example" in output
    lines = output.splitlines()
    first = dict(zip(lines[2].split(), lines[3].split(), strict=False))
    held, trained = (int(first[name].replace(",", "")) for name in ("parameters", "trained"))
    assert held == pytest.approx(70.8e9 / (8 if sharding == "stage3" else 1), rel=0.01)
    assert trained < held / 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gtp2"], "Did you mean gpt2"),
        (["gpt2", "--tensor_parallel_degree=two"], "must be a whole number"),
        (["gpt2", "--dry-run"], "--dry-run with --world-size"),
    ],
)
def test_a_mistake_is_named(words, message, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["check", *words])
    assert message in f"{stop.value.code}{capsys.readouterr().err}"
