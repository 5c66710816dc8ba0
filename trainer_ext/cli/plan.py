import argparse
import dataclasses
import json
import sys


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext plan",
        description="Predict memory and step time for every layout, and print the best that fit. "
        "Only the model's configuration is read.",
        epilog="Example: %(prog)s HuggingFaceTB/SmolLM2-135M --world-size 8 --seq-len 2048 --global-batch 64",
        argument_default=argparse.SUPPRESS,
    )

    def add(name: str, summary: str, group: argparse._ActionsContainer = parser, **settings: object) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        group.add_argument(*spellings, help=summary, **settings)  # type: ignore[arg-type]

    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder with a config.json")
    add("world-size", "ranks", type=int, metavar="N", required=True)
    add("seq-len", "tokens in a sequence", type=int, metavar="S", required=True)
    add("global-batch", "sequences in an optimizer step", type=int, metavar="B", required=True)
    add("method", "how it is trained (default: sft). DPO's batch counts pairs", choices=["sft", "dpo", "grpo"])
    engines = "model (the default), continuous_batching, vllm_colocate, vllm_sleep or vllm_server"
    add("engine", f"what generates for grpo: {engines}", metavar="NAME")
    add("completion-len", "of a sequence's tokens, those that grpo generates (default: half)", type=int, metavar="C")
    add("vllm-gpu-memory-utilization", "a colocated engine's share of a GPU (default: 0.3)", type=float, metavar="U")
    add("device", "h100 (the default), h200, a100-40g, a100-80g, cpu, or local to measure this machine")
    add("memory-gb", "a rank's memory in GiB, of which 90%% is used", type=float, metavar="G")
    add("ranks-per-node", "ranks that share the fast link (default: 8)", type=int, metavar="K")
    add("network-gbps", "gigabits a second between nodes, for each rank", type=float, metavar="R")
    add("precision", "of the computation (default: bf16, or fp32 on a CPU)", choices=["fp32", "bf16", "fp16"])
    add("weights", "as loaded (default: fp32; with LoRA in bf16, as stored)", choices=["fp32", "bf16", "fp16"])
    add("quantization", "of the frozen weights, with --lora-rank", choices=["nf4", "fp4", "int8"])
    add("optim", "a kind of AdamW, such as adamw_bnb_8bit", metavar="NAME")
    add("padded", "batches are padded or packed, which costs some models a mask", action="store_true")
    add("mean-len", "real tokens in a padded sequence, on average", type=int, metavar="S")
    add("lora-rank", "train LoRA adapters of this rank on frozen weights", type=int, metavar="R")
    add("lora-target-modules", "the layers to adapt (default: all linear ones)", nargs="+", metavar="NAME")
    add("freeze", "freeze the parameters whose names have one of these in them", nargs="+", metavar="PATTERN")
    add("top", "how many layouts to show (default: 5)", type=int, metavar="N")
    add("json", "print a list for programs, best first", action="store_true")
    kept = parser.add_argument_group("settings to keep, as in `train`")
    for name in ("tensor", "context", "expert", "pipeline", "sharding"):
        add(f"{name}-parallel-degree", "", kept, type=int, metavar="N")
    for name in ("virtual-pp-degree", "per-device-train-batch-size"):
        add(name, "", kept, type=int, metavar="N")
    for name in ("sharding", "offload", "pipeline-schedule-mode", "hybrid-parallel-topo-order"):
        add(name, "", kept, metavar="NAME")
    for name in ("sequence-parallel", "activation-checkpointing"):
        add(name, "", kept, type=_boolean, nargs="?", const=True, metavar="BOOL")
    options = vars(parser.parse_args(argv))

    from trainer_ext.planner.planning import plan

    as_json = options.pop("json", False)
    try:
        plans = plan(**options)
    except ValueError as error:
        sys.exit(f"error: {error}")
    if as_json:
        print(json.dumps([dataclasses.asdict(each) for each in plans], indent=2))
        print(*plans.notes[1:], sep="\n", end="\n" * (len(plans.notes) > 1), file=sys.stderr)
    else:
        print(plans)
