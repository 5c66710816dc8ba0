import re
from dataclasses import dataclass, field

import pytest

from recipes.__main__ import find_script
from recipes.common.mistakes import Mistake
from recipes.common.settings import Settings, parse_settings
from recipes.lora import LoraSettings
from trainer_ext import cli


@dataclass
class OwnSettings(Settings):
    layers: list[int] = field(default_factory=list)


@pytest.fixture
def parse(tmp_path):
    def parse(text, *flags, encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
        return parse_settings(OwnSettings, [str(tmp_path / "my.yaml"), *flags])

    return parse


def test_flags_win_over_the_file_and_the_file_over_what_it_extends(parse):
    settings, args = parse("extends: gpt2\nmax_steps: 7\nseed: 1\nmax_length: 9\n", "--seed", "42", "--max-length=5")
    assert (settings.model_name_or_path, settings.max_length) == ("distilbert/distilgpt2", 5)
    assert (args.max_steps, args.seed, args.output_dir) == (7, 42, "out/my")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_values_are_read_by_the_type_of_their_setting(parse, encoding):
    lines = [
        "model_name_or_path: café  # a folder",
        "run_name: 007",
        "save_strategy: no",
        "Learning-Rate:\xa03e-4",
        "max_steps: '12'",
        "packing: Yes",
        "train_file:",
        "layers: [1, 3]",
        "label_names: [labels]",
        "lr_scheduler_kwargs: {min_lr: 1e-6, name: a}",
        "resume_from_checkpoint: true",
    ]
    settings, args = parse("\r\n".join(lines), encoding=encoding)
    assert settings == OwnSettings(model_name_or_path="café", packing=True, layers=[1, 3])
    assert (args.run_name, args.save_strategy, args.learning_rate, args.max_steps) == ("007", "no", 3e-4, 12)
    assert (args.label_names, args.lr_scheduler_kwargs) == (["labels"], {"min_lr": 1e-6, "name": "a"})
    assert args.resume_from_checkpoint is True


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed: 1\nlerning_rate: 1", [], r"my.yaml, line 2: .*'lerning_rate'. Did you mean learning_rate\?"),
        ("extends: gpt2", ["--max_step", "1"], r"no flag --max_step. Did you mean --max_steps\?"),
        ("extends: gpt2", ["--tp-size", "2"], "no flag --tp-size. Use tensor_parallel_degree"),
        ("zero_stage: 3", [], "line 1: .*'zero_stage'. Use sharding"),
        ("extends: gpt2", ["--bits", "4"], r"no flag --bits. --help-all lists them.$"),
        ("extends: gpt2", ["--max-seq-length", "9"], r"Did you mean --max_length\?"),
        ("extends: gpt2", ["--max_steps", "ten"], "--max_steps.*invalid int value: 'ten'"),
        ("extends: gpt2", ["stray"], "'stray' belongs to no flag"),
        ("extends: lama", [], r"line 1: .*Did you mean llama\?"),
        ("extends: my.yaml", [], "line 1: `extends` goes round in a circle"),
        ("seed: 1\nmax_steps: 1,000", [], "line 2: max_steps: invalid int value: '1,000'"),
        ("seed: [1, 2]", [], "line 1: this setting takes one value"),
        ("seed: 1\nseed: 2", [], "line 2: seed is set already"),
        ("seed: 1\nmax_steps 2\npacking: true", [], "line 2: 'max_steps 2' is not valid YAML"),
        ("seed: 1\n\tmax_steps: 2", [], "line 2: .* is not valid YAML"),
        ("nproc: 2", [], "line 1: nproc belongs on the command line"),
        ("", [], "my.yaml has no settings"),
        ("seed: 1", [], "Name a model with --model_name_or_path"),
        ("extends: gpt2\ntrain_file: a.txt", ["--dataset_name", "b"], "are both set"),
    ],
)
def test_mistakes_name_the_place_and_the_fix(parse, text, flags, message):
    with pytest.raises(Mistake, match=message):
        parse(text, *flags)


@pytest.mark.parametrize("flag", ["lora_rank=0", "lora_rank=99999999", "lora_alpha=-1", "lora_dropout=nan"])
def test_impossible_adapters_are_refused_by_name(flag):
    with pytest.raises(Mistake, match=f"^{flag} must be"):
        parse_settings(LoraSettings, ["llama-lora", f"--{flag}"])


def test_help_is_short_and_the_rest_comes_on_request(capsys):
    def shown(start):
        with pytest.raises(SystemExit):
            start()
        text = capsys.readouterr().out
        return len(text.splitlines()), set(re.findall(r"--\w+", text))

    num_lines, flags = shown(lambda: parse_settings(OwnSettings, ["gpt2", "--help"]))
    assert num_lines < 30 and {"--sharding", "--layers"} < flags and "--adam_beta1" not in flags
    _, every_flag = shown(lambda: parse_settings(OwnSettings, ["--help-all"]))
    assert flags | {"--adam_beta1"} < every_flag
    num_lines, flags = shown(lambda: cli.main(["train", "--help"]))
    assert num_lines < 40 and flags - every_flag == {"--nproc"}


def test_a_script_beside_the_settings_comes_before_a_shipped_one(tmp_path):
    (tmp_path / "my.yaml").write_text("script: lora.py")
    assert find_script(str(tmp_path / "my.yaml")) == find_script("llama-lora") != find_script("llama")
    (tmp_path / "lora.py").touch()
    assert find_script(str(tmp_path / "my.yaml")) == tmp_path / "lora.py"
    (tmp_path / "my.yaml").write_text("script: other.py")
    with pytest.raises(Mistake, match=r"line 1: there is no script 'other\.py'"):
        find_script(str(tmp_path / "my.yaml"))
