import itertools
import json
import random
import re
import xml.etree.ElementTree

import pytest
from ranks import ROOT

from strategies.pipeline.schedule.jobs import ScheduleError, SkipTransfer, chunk_ranks
from strategies.pipeline.schedule.program import build_program, forward_tick
from strategies.pipeline.schedule.verifier import verify_alike, verify_compute, verify_transfers
from trainer_ext import Job, register, simulate_schedule
from trainer_ext.cli import main

CHUNKS = {"FThenB": (1, 2, 3, 4), "VPP": (1, 2, 3, 4), "ZBVPP": (1, 2, 3, 4), "ZBV": (2,), "DualPipeV": (2,)}
KINDS = {"F": "forward", "B": "backward", "I": "backward_input", "W": "backward_weight"}
KINDS |= {"sf": "send_forward", "rf": "recv_forward", "sb": "send_backward", "rb": "recv_backward"}


def parse(*ranks):
    """One chunk on each rank, with jobs such as F0 or sb1."""
    return [[Job(KINDS[job[:-1]], int(job[-1]), rank) for job in jobs.split()] for rank, jobs in enumerate(ranks)]


@pytest.mark.parametrize("name", ["FThenB", "1F1B", "Eager1F1B", "VPP", "ZBH1", "ZBVPP", "ZBV", "DualPipeV"])
def test_every_schedule_is_proved_at_every_size(name):
    for stages in range(2, 9):
        for micro_batches in range(1, 33):
            for chunks in CHUNKS.get(name, (1,)):
                program = build_program(name, stages, micro_batches, chunks)
                kinds = [job.kind for jobs in program for job in jobs]
                assert kinds.count("forward") == stages * chunks * micro_batches
                if name != "DualPipeV":  # which splits some
                    assert kinds.count("backward_weight") == kinds.count("forward") * name.startswith("ZB")
                assert kinds.count("send_forward") == kinds.count("recv_backward") >= micro_batches


@pytest.mark.parametrize(
    ("name", "chunks", "idle_share", "in_flight"),
    [
        ("GPipe", 1, 3 / 19, [16, 16, 16, 16]),
        ("1F1B", 1, 3 / 19, [4, 3, 2, 1]),
        ("Eager1F1B", 1, 3 / 19, [7, 5, 3, 1]),
        ("VPP", 2, 3 / 35, [11, 9, 7, 5]),
        ("ZBH1", 1, 3 / 51, [4, 4, 4, 4]),
        ("ZBVPP", 2, 3 / 99, [8, 8, 8, 8]),
        ("ZBV", 2, 3 / 99, [8, 8, 8, 8]),
    ],
)
def test_idle_shares_and_memory(name, chunks, idle_share, in_flight):
    timeline = simulate_schedule(name, 4, 16, chunks)
    assert timeline.idle_share == pytest.approx(idle_share)
    assert timeline.in_flight == in_flight


def test_shortcuts_between_any_chunks_are_proved():
    source = random.Random(0)
    for _ in range(300):
        name = source.choice(["1F1B", "ZBH1", *CHUNKS])
        stages, count, chunks = source.randint(3, 6), source.randint(1, 14), source.choice(CHUNKS.get(name, (1,)))
        pairs = [(a, b) for a, b in itertools.combinations(range(stages * chunks), 2) if b > a + 1]
        skips = source.sample(pairs, source.randint(1, min(len(pairs), 6)))
        program = build_program(name, stages, count, chunks, skips)
        rank_of = chunk_ranks(program)
        num_remote = sum(rank_of[a] != rank_of[b] for a, b in skips)
        assert sum(isinstance(job, SkipTransfer) for jobs in program for job in jobs) == 4 * count * num_remote


def test_a_shortcut_out_of_turn_fails_the_proof():
    first, middle, last = map(list, build_program("1F1B", 3, 2, 1, [(0, 2)]))
    send = first.pop(first.index(SkipTransfer("send_forward", 0, 0, 2)))
    with pytest.raises(ScheduleError, match="out of turn"):
        verify_transfers([[send, *first], middle, last])
    with pytest.raises(ScheduleError, match=r"(?s)deadlocks.*with chunk 0"):
        verify_transfers([[*first, send], middle, last])


def test_every_beat_without_backward_finishes():
    for name, chunks in (("1F1B", 1), ("VPP", 3), ("ZBV", 2)):
        for stages, count in itertools.product(range(2, 6), (1, 2, 9)):
            rank_of, ticks = chunk_ranks(build_program(name, stages, 1, chunks)), range(stages * chunks + count)
            program = [[job for n in ticks for job in forward_tick(rank_of, r, n, range(count))] for r in range(stages)]
            assert sum(job.kind == "forward" for jobs in program for job in jobs) == stages * chunks * count
            verify_transfers(program)


def test_ranks_that_build_different_schedules_are_found():
    one, other = (build_program(name, 2, 4, 1) for name in ("1F1B", "GPipe"))
    verify_alike([one, one])
    with pytest.raises(ScheduleError, match=r"for stage 0, rank 0 lists .* where rank 2 lists"):
        verify_alike([one, one, other])


def test_receives_are_posted_ahead_of_the_job_that_needs_them():
    first, second = build_program("Eager1F1B", 2, 6, 1)
    for jobs, receive, consumer in ((first, "recv_backward", "backward"), (second, "recv_forward", "forward")):
        chunk = jobs[0].chunk
        between = jobs[jobs.index(Job(receive, 3, chunk)) : jobs.index(Job(consumer, 3, chunk))]
        assert any(job.kind in ("forward", "backward") for job in between)


def test_two_neighbours_that_both_send_first_deadlock():
    first = "F0 sf0 F1 sf1 rb0 B0 rb1 B1"
    verify_transfers(parse(first, "rf0 F0 B0 rf1 sb0 F1 B1 sb1"))
    with pytest.raises(ScheduleError) as error:
        verify_transfers(parse(first, "rf0 F0 B0 sb0 rf1 F1 B1 sb1"))
    assert "rank 0 is at send_forward(micro-batch 1, chunk 0) and waits for rank 1" in str(error.value)
    assert "rank 1 is at send_backward(micro-batch 0, chunk 1) and waits for rank 0" in str(error.value)
    assert "The cycle is rank 0 -> rank 1 -> rank 0." in str(error.value)


@pytest.mark.parametrize(
    ("second", "message"),
    [("F0 rf0 B0 sb0", "before its input"), ("rf0 F0 sb0 B0", "before its input"), ("rf0 F0 B0", "never passes on")],
)
def test_misplaced_transfers_are_rejected(second, message):
    with pytest.raises(ScheduleError, match=message):
        verify_transfers(parse("F0 sf0 rb0 B0", second))


def test_the_textbook_interleaving_has_a_cycle():
    @register("schedule", "textbook", replace=True)
    def textbook(stages, micro_batches, chunks):
        rounds = [range(start, min(start + stages, micro_batches)) for start in range(0, micro_batches, stages)]
        schedule = []
        for rank in range(stages):
            own = range(rank, stages * chunks, stages)
            forwards = [Job("forward", m, chunk) for round_ in rounds for chunk in own for m in round_]
            backwards = [Job("backward", m, chunk) for round_ in rounds for chunk in own[::-1] for m in round_]
            warmup = 2 * (stages - 1 - rank) + (chunks - 1) * stages
            pairs = list(zip(forwards[warmup:], backwards, strict=False))
            schedule.append(forwards[:warmup] + [job for pair in pairs for job in pair] + backwards[len(pairs) :])
        return schedule

    assert simulate_schedule("textbook", 4, 8, 3).idle_share == simulate_schedule("VPP", 4, 8, 3).idle_share
    with pytest.raises(ValueError, match=r"(?s)deadlocks.*The cycle is"):
        simulate_schedule("textbook", 4, 5, 3)


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("F0 F1 B0", r"micro-batch 1 of chunk 0, rank 0 runs \['forward'\]"),
        ("F0 F0 F1 B0 B1", "each once"),
        ("B0 F0 F1 B1", "in that order"),
        ("F0 F1 W0 I0 B1", "in that order"),
        ("F0 F1 I0 B1", "backward_weight"),
        ("F1 F0 B0 B1", "must count up"),
        ("F0 F1 F2 B0 B1", "a micro-batch below 2"),
        ("F0 sf0 F1 B0 B1", "with a kind among"),
    ],
)
def test_incomplete_schedules_are_rejected(first, message):
    with pytest.raises(ScheduleError, match=message):
        verify_compute(parse(first, "F0 B0 F1 B1"), 2, 2, 1)


def test_the_command_draws_and_reports(tmp_path, capsys):
    main(["schedule", "1f1b", "--stages", "2", "--micro-batches", "2", "--svg", str(tmp_path / "a.svg")])
    assert "rank 0 F0 F1 ......B0--- ...B1---\nrank 1 ...F0 B0--- F1 B1--- ......" in capsys.readouterr().out
    assert len(xml.etree.ElementTree.parse(tmp_path / "a.svg").findall("{*}rect")) == 1 + 2 + 8 + 2
    main(["schedule", "ZBV", "--stages", "4", "--micro-batches", "16", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["idle_share"], report["peak_in_flight"], report["deadlock_free"]) == (pytest.approx(1 / 33), 8, True)


def test_the_command_reports_a_users_deadlock(tmp_path, capsys):
    (plug_in := tmp_path / "mine.py").write_text(
        "from trainer_ext import Job, register\n"
        "jobs = lambda order, chunk: [Job(kind, int(m), chunk) for kind, m in map(str.split, order.split(','))]\n"
        "register('schedule', 'stuck', replace=True)(lambda *_: [jobs('forward 0,backward 0,forward 1,backward 1', 0),"
        "jobs('forward 0,forward 1,backward 0,backward 1', 1)])"
    )
    with pytest.raises(SystemExit, match="1"):
        main(["schedule", "stuck", "--stages", "2", "--micro-batches", "2", "--json", "--plug-in", str(plug_in)])
    output = capsys.readouterr()
    assert json.loads(output.out)["deadlock_free"] is False
    assert "The cycle is rank 0 -> rank 1 -> rank 0." in output.err


def test_a_name_stays_text_in_the_picture():
    register("schedule", "<a&b>", replace=True)(lambda *_: parse("F0 B0"))
    picture = xml.etree.ElementTree.fromstring(simulate_schedule("<a&b>", 1, 1)._repr_svg_())
    assert picture.find("{*}text").text.startswith("<a&b>")


def test_the_pictures_in_the_docs_are_current():
    docs = ROOT / "docs"
    pictures = re.findall(r"images/((\w+)-(\d)\.svg)", (docs / "pipelines.md").read_text())
    assert len(pictures) >= 7
    for file, name, chunks in pictures:
        assert (docs / "images" / file).read_text() == simulate_schedule(name, 4, 8, int(chunks)).svg()
