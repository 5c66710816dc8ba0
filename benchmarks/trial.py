"""How long planning takes for large models that have no tensor plan, as every rank does it at the start."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.report import Report, build_parser
from trainer_ext.config.options import ParallelOptions
from trainer_ext.model.planning.plan import plan_model

DEGREE = 8
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
QWEN_122B = {"hidden_size": 3072, "num_hidden_layers": 48, "num_attention_heads": 32, "linear_num_value_heads": 64}
SIZES = {
    "apertus": LLAMA_70B | {"intermediate_size": 43008, "num_key_value_heads": 8},
    "gpt_oss": {},
    "qwen3_5_moe_text": QWEN_122B | {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "deepseek_v3": {},
}


def main() -> None:
    options = build_parser(__doc__, SIZES).parse_args()
    report = Report(options)
    caption = f"Planning tensor and sequence parallelism over {DEGREE} ranks, with all of its trials."
    report.start_table(caption, ["model type", "parameters, billions", "seconds"])
    layout = ParallelOptions(tensor_parallel_degree=DEGREE, sequence_parallel=True)
    for name in options.only:
        sizes = SIZES[name] | ({"num_hidden_layers": 4} if options.tiny else {})
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **sizes))
        start = time.perf_counter()
        plan_model(model, layout, layout.resolve(DEGREE))
        seconds = time.perf_counter() - start
        report.add_row([name, f"{model.num_parameters() / 1e9:.0f}", f"{seconds:.1f}"], name=name, seconds=seconds)
    report.exit_if_failed()


if __name__ == "__main__":
    main()
