"""The command line, and the order of the report's sections."""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import gpu_report

ROOT = Path(__file__).parents[2]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_report", description=gpu_report.__doc__)
    add = parser.add_argument
    add("--json", type=Path, default=Path("out/gpu_report.json"), help="gets each result (default: %(default)s)")
    add("--only", nargs="+", metavar="PATTERN", help="the cases to run, such as 'speed/G1/*'; --list shows them all")
    add("--list", action="store_true", help="name the cases, and run none")
    add("--resume", action="store_true", help="keep the cases that passed in the JSON file, and run the rest")
    add("--minutes", type=float, default=9.5, help="skip what has not run by then (default: %(default)s)")
    add("--jobs", type=int, default=4, help="checks that run at once (default: %(default)s)")
    add("--pretend", action="store_true", help="rehearse on a CPU, at tiny sizes, on the tests' pretend GPU")
    return parser.parse_args()


def use_the_tests_ranks(device: str) -> None:
    """The report starts ranks and compares runs as the tests do. Before torch loads, which reads the environment."""
    folders = [str(ROOT), str(ROOT / "tests" / "support")]
    sys.path[:0] = folders
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    os.environ.update(TEST_DEVICE=device, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that a process may ask for a GPU, and still fork
    if device == "pretend":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + 60 * options.minutes
    use_the_tests_ranks("pretend" if options.pretend else "cuda")

    import torch

    from benchmarks.gpu_report import host, kernels, layouts, speed, tables
    from benchmarks.gpu_report.cases import Journal, chosen

    num_gpus = 1 if options.pretend else torch.cuda.device_count()
    is_tiny = options.pretend
    checks = [*kernels.cases(is_tiny), *layouts.cases(is_tiny), *host.cases(is_tiny)]
    races = speed.cases(is_tiny, num_gpus)
    if options.list:
        print(*(case.name + " (on request)" * case.is_on_request for case in checks + races), sep="\n")
        return
    if not num_gpus:
        sys.exit(f"torch {torch.__version__} finds no GPU. With --pretend the report is rehearsed on the CPU.")
    checks, races = chosen(checks, options.only), chosen(races, options.only)
    if not checks + races:
        sys.exit(f"No case matches {' '.join(options.only)}. --list names them.")

    journal = Journal(options.json, deadline, options.resume)
    with ThreadPoolExecutor(1) as compiler, ThreadPoolExecutor(options.jobs) as pool:
        # Compiling takes the host a minute, so it fills the compiler's cache beside the checks, which are not timed.
        compiler.map(journal.prepare, races if checks else [])
        list(pool.map(journal.run, checks))
    for case in races:
        journal.run(case)
    print(tables.summary(journal.content))
    sys.exit(journal.has_failures)


if __name__ == "__main__":
    main()
