"""Fine-tune an image classifier. `tensor_parallel_degree` splits a convolutional one by image width.

trainer-ext train resnet --nproc 2 --tensor_parallel_degree 2 --train_folder photos
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageClassification, EvalPrediction

from recipes.common.divergence import StopOnDivergence
from recipes.common.images import ImageSettings, load_images
from recipes.common.mistakes import plain_errors
from recipes.common.report import ending, plot_losses
from recipes.common.settings import parse_settings
from trainer_ext import AutoParallelTrainer, load_lazily


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": float(np.mean(np.argmax(prediction.predictions, -1) == prediction.label_ids))}


def main() -> None:
    settings, args = parse_settings(ImageSettings)
    data = load_images(settings)
    args.eval_on_start &= data.held_out is not None
    model = load_lazily(
        settings.model_name_or_path,
        AutoModelForImageClassification,
        dtype=torch.float32,
        id2label=dict(enumerate(data.classes)),
        label2id={name: index for index, name in enumerate(data.classes)},
        ignore_mismatched_sizes=True,  # a new head for these classes
    )
    trainer = AutoParallelTrainer(
        model=model,
        args=args,
        train_dataset=data.train,
        eval_dataset=data.held_out,
        processing_class=data.processor,
        compute_metrics=accuracy,
    )
    trainer.add_callback(StopOnDivergence(trainer))
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    if data.held_out is not None:
        trainer.evaluate()
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        plot_losses(trainer.state, Path(str(args.output_dir), "loss.png"))
        print(f"\n{ending(trainer.state)}. The model is in {args.output_dir}")
        if scores := [entry["eval_accuracy"] for entry in trainer.state.log_history if "eval_accuracy" in entry]:
            print("Held-out accuracy:", " -> ".join(f"{score:.2f}" for score in scores))


if __name__ == "__main__":
    with plain_errors():
        main()
