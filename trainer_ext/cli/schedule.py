"""`trainer-ext schedule`: prove a pipeline schedule, and draw it."""

import argparse
import json
import runpy
import shutil
from pathlib import Path

from strategies.pipeline.schedule.jobs import ScheduleError
from strategies.pipeline.schedule.timeline import simulate_schedule

_MAX_FORWARDS = 2**20  # the proof takes time and memory for each


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="trainer-ext schedule",
        description="Prove a pipeline schedule free of deadlock, and draw it with equal costs and free transfers.",
    )
    parser.add_argument("name", metavar="NAME", help="a registered schedule, such as 1F1B, VPP or ZBV")
    parser.add_argument("--stages", type=int, required=True, metavar="P", help="pipeline ranks")
    parser.add_argument("--micro-batches", type=int, required=True, metavar="M")
    parser.add_argument("--chunks", type=int, metavar="V", help="chunks on each rank (default: 1, or 2 in a V)")
    parser.add_argument("--plug-in", type=Path, metavar="FILE", help="a Python file that registers schedules")
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also write a picture")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON, in place of the drawing")
    options = parser.parse_args(argv)
    is_v = options.name.upper() in ("ZBV", "DUALPIPEV")
    chunks = options.chunks if options.chunks is not None else 2 if is_v else 1
    if max(options.stages, 1) * max(options.micro_batches, 1) * max(chunks, 1) > _MAX_FORWARDS:
        parser.error(f"--stages x --micro-batches x --chunks is over {_MAX_FORWARDS:,}. Lower them.")
    report = {"name": options.name, "stages": options.stages, "micro_batches": options.micro_batches, "chunks": chunks}
    try:
        if options.plug_in:
            runpy.run_path(str(options.plug_in))
        timeline = simulate_schedule(options.name, options.stages, options.micro_batches, chunks)
        if options.svg:
            options.svg.write_text(timeline.svg(), encoding="utf-8")
    except (ValueError, OSError) as error:
        if options.json and isinstance(error, ScheduleError):
            failure = {"idle_share": None, "peak_in_flight": None, "deadlock_free": False, "error": str(error)}
            print(json.dumps(report | failure))
        parser.exit(1, f"{parser.prog}: {error}\n")
    figures = {
        "idle_share": timeline.idle_share,
        "peak_in_flight": timeline.peak_in_flight,
        "in_flight": timeline.in_flight,
        "duration": timeline.duration,
        "deadlock_free": True,
    }
    print(json.dumps(report | figures) if options.json else timeline.text(shutil.get_terminal_size().columns))
