"""The resnet recipe and its images, with a tiny model in place of its own."""

import json

import pytest
import transformers
from PIL import Image
from ranks import run_ranks

from recipes.common.images import ImageSettings, load_images
from recipes.common.mistakes import Mistake


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    transformers.set_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], num_labels=10)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    transformers.ConvNextImageProcessorPil(image_mean=[0.5] * 3, image_std=[0.5] * 3).save_pretrained(folder)
    return str(folder)


def write_images(folder, *names):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(("RGB", "L")[index % 2], (9 + index, 7), "white").save(folder / name)
    return str(folder)


def test_the_recipe_learns_its_generated_images_alike_split_and_whole(model, tmp_path):
    def train(num_ranks):
        from trainer_ext.cli import main

        flags = {"model_name_or_path": model, "output_dir": tmp_path / str(num_ranks), "optim": "sgd", "max_steps": 8}
        flags |= {"image_height": 16, "image_width": 70, "learning_rate": 0.1, "tensor_parallel_degree": num_ranks}
        main(["train", "resnet", *(f"--{name}={value}" for name, value in flags.items())])

    def losses(num_ranks):
        run_ranks(num_ranks, train, num_ranks)
        logs = json.loads((tmp_path / f"{num_ranks}/trainer_state.json").read_text())["log_history"]
        return [entry["eval_loss"] for entry in logs if "eval_accuracy" in entry]

    before, after = split = losses(2)
    assert after < before
    assert split == pytest.approx(losses(1), rel=1e-4)
    saved = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "2")
    assert saved.config.id2label == {0: "diagonal", 1: "horizontal", 2: "vertical"}


def test_a_folder_of_mixed_images(model, tmp_path):
    folder = write_images(tmp_path, "dog/1.png", "dog/old/2.JPG", "cat/1.bmp", "cat/2.png", "cat/3.png", ".trash/1.png")
    (tmp_path / "cat/notes.txt").write_text("not an image")
    data = load_images(ImageSettings(model, folder, hold_out_every=2, image_height=8, image_width=40))
    assert data.classes == ["cat", "dog"]
    assert [[row["labels"] for row in rows] for rows in (data.train, data.held_out)] == [[0, 0, 1], [0, 1]]
    for row in (*data.train, *data.held_out):
        assert row["pixel_values"].shape == (3, 8, 40)
        assert row["pixel_values"].min().item() == pytest.approx(1)
    assert load_images(ImageSettings(model, folder, hold_out_every=0)).held_out is None


@pytest.mark.parametrize(
    ("train", "held_out", "message"),
    [
        ([], [], "is not a folder"),
        (["cat/1.png"], [], "has one class, 'cat'"),
        (["cat/1.png", "2.png"], [], "2.png belongs to no class"),
        (["cat/1.png", "dog/1.png"], ["cats/1.png"], "Did you mean cat?"),
    ],
)
def test_a_wrong_folder_is_named(model, tmp_path, train, held_out, message):
    folders = write_images(tmp_path / "a", *train), write_images(tmp_path / "b", *held_out) if held_out else None
    with pytest.raises(Mistake, match=message):
        load_images(ImageSettings(model, *folders))


def test_a_broken_or_deep_image_is_named(model, tmp_path):
    folder = write_images(tmp_path, "cat/1.png", "dog/1.png")
    (tmp_path / "cat/1.png").write_text("broken")
    Image.new("I;16", (4, 4), 1000).save(tmp_path / "dog/1.png")
    rows = load_images(ImageSettings(model, folder)).train
    for index, message in enumerate(["cat/1.png cannot be read", "dog/1.png has more than 8 bits"]):
        with pytest.raises(Mistake, match=message):
            rows[index]
