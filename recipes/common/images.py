"""Labelled images from a folder that has one subfolder for each class, or a small generated set."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from recipes.common.mistakes import Mistake, did_you_mean, refuse
from recipes.common.settings import setting

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MAX_PIXELS = 2**28  # 3 GiB for one image in fp32
_STRIPE_ANGLES = {"diagonal": np.pi / 4, "horizontal": np.pi / 2, "vertical": 0.0}

Classes = dict[str, list[Any]]  # each class's files, or its images


@dataclasses.dataclass
class ImageSettings:
    model_name_or_path: str = setting("", "an image classifier: its name on the hub, or a folder")
    train_folder: str | None = setting(None, "one subfolder of images for each class; by default, generated stripes")
    validation_folder: str | None = setting(None, "held-out images, in subfolders of the same names")
    hold_out_every: int = setting(5, "without validation_folder, hold out one image in this many; 0 for none")
    image_height: int = setting(224, "every image is resized to this height")
    image_width: int = setting(224, "every image is resized to this width")

    def __post_init__(self) -> None:
        problems = {
            "Name a model with --model_name_or_path, or start from a recipe.": not self.model_name_or_path,
            "validation_folder needs a train_folder.": self.validation_folder and not self.train_folder,
            "image_height and image_width must be 1 or more.": min(self.image_height, self.image_width) < 1,
            f"image_height={self.image_height} by image_width={self.image_width} is over {_MAX_PIXELS:,} pixels.": (
                self.image_height * self.image_width > _MAX_PIXELS
            ),
            f"hold_out_every={self.hold_out_every} must be 2 or more, or 0 to hold nothing out.": (
                self.hold_out_every < 0 or self.hold_out_every == 1
            ),
        }
        refuse(problems)


@dataclasses.dataclass
class Images(torch.utils.data.Dataset):
    rows: list[tuple[Path | Image.Image, int]]
    size: tuple[int, int]  # (width, height)
    processor: Any

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        source, label = self.rows[index]
        image = (_read(source) if isinstance(source, Path) else source).resize(self.size)
        return {"pixel_values": self.processor(image, return_tensors="pt")["pixel_values"][0], "labels": label}


@dataclasses.dataclass
class ImageData:
    classes: list[str]
    train: Images
    held_out: Images | None
    processor: Any  # the model's own scaling, without its square crop


def load_images(settings: ImageSettings) -> ImageData:
    size = (settings.image_width, settings.image_height)
    every = settings.hold_out_every
    train = _list_folder(settings.train_folder) if settings.train_folder else _draw_stripes(size)
    if len(train) < 2:
        raise Mistake(f"{settings.train_folder} has one class, {next(iter(train))!r}. Give it two subfolders or more.")
    held_out = _list_folder(settings.validation_folder) if settings.validation_folder else {}
    for name in held_out.keys() - train.keys():
        raise Mistake(f"validation_folder has the class {name!r}, and train_folder doesn't.{did_you_mean(name, train)}")
    if every and not held_out:
        for name, images in train.items():
            held_out[name] = images[every - 1 :: every]
            del images[every - 1 :: every]
    classes = list(train)
    processor = AutoImageProcessor.from_pretrained(
        settings.model_name_or_path, backend="pil", do_resize=False, do_center_crop=False
    )

    def dataset(found: Classes) -> Images:
        return Images([(image, classes.index(name)) for name in found for image in found[name]], size, processor)

    return ImageData(classes, dataset(train), dataset(held_out) or None, processor)


def _list_folder(name: str) -> Classes:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        raise Mistake(f"{folder} is not a folder. Give the path of one, from {Path.cwd()}.")
    found: Classes = {}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.suffix.lower() not in _SUFFIXES or any(part.startswith(".") for part in parts):
            continue
        if len(parts) == 1:
            raise Mistake(f"{path} belongs to no class. Move it into a subfolder that is named for its class.")
        found.setdefault(parts[0], []).append(path)
    if not found:
        raise Mistake(f"{folder} has no images. Put them in one subfolder for each class, as in cats/1.jpg.")
    return found


def _read(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):  # converting would clip, not scale
                raise Mistake(f"{path} has more than 8 bits a channel. Scale it to 8 bits first.")
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise Mistake(f"{path} cannot be read as an image ({error}). Replace or remove it.") from None


def _draw_stripes(size: tuple[int, int], count: int = 20) -> Classes:
    """Noisy stripes of random spacing and colour. The class is their direction."""
    generator = np.random.default_rng(0)
    columns, rows = np.meshgrid(*map(np.arange, size))

    def draw(angle: float) -> Image.Image:
        wave = np.sin((columns * np.cos(angle) + rows * np.sin(angle)) / generator.uniform(1.5, 5))
        pixels = 128 + wave[..., None] * generator.uniform(30, 100, 3) + generator.normal(0, 10, (*wave.shape, 3))
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    return {name: [draw(angle) for _ in range(count)] for name, angle in _STRIPE_ANGLES.items()}
