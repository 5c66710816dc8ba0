"""The end of every recipe: train between two evaluations, save, and report."""

from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer

from recipes.common.data import Data
from recipes.common.divergence import StopOnDivergence
from recipes.common.report import RunReport, ending, measure_of, peak_flops, plot_losses
from recipes.common.stop_tokens import add_stop_tokens


def train_and_save(trainer: Trainer, data: Data) -> None:
    args = trainer.args
    report = RunReport(None if data.is_generated else peak_flops(trainer.args))
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    # First in line, so that TensorBoard and the like receive what it adds to the logs.
    trainer.callback_handler.callbacks.insert(0, report)
    trainer.add_callback(StopOnDivergence(trainer))
    if args.include_num_input_tokens_seen == "no" and not data.is_generated:
        args.include_num_input_tokens_seen = "all" if data.is_packed else "non_padding"
    args.eval_on_start &= data.held_out is not None
    model: Any = trainer.model
    add_stop_tokens(model, data.tokenizer)  # before training, so that checkpoints have them too

    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    state = trainer.state
    evaluated_steps = [entry["step"] for entry in state.log_history if "eval_loss" in entry]
    if data.held_out is not None and (state.global_step not in evaluated_steps or args.load_best_model_at_end):
        trainer.evaluate()
    trainer.save_model()
    trainer.save_state()

    if trainer.is_world_process_zero():
        if hasattr(model, "peft_config"):  # an adapter is saved without one
            model.generation_config.save_pretrained(args.output_dir)
        measure = measure_of(state)
        plot = Path(str(args.output_dir), f"{measure}.png")
        plot_losses(state, plot)
        lines = report.summary(state) | {"model": str(args.output_dir), f"{measure} plot": str(plot)}
        if data.stream_tally and data.stream_tally.num_rows:
            lines["streamed"] = "; ".join([f"{data.stream_tally.num_rows:,} rows", *data.stream_tally.lines()])
        print(f"\n{ending(state)}")
        print(*(f"  {title:<14} {value}" for title, value in lines.items()), sep="\n")
