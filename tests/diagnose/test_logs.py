"""The logs of real jobs that fail, and logs that invite a wrong culprit."""

import gzip
import re
import shlex
import sys

import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank.diagnose import scanning
from tests import processes
from tests.diagnose import jobs
from tests.diagnose.jobs import found, verdict

pytestmark = pytest.mark.xdist_group("failed jobs")
full = pytest.mark.full


def test_an_exception_is_traced_to_its_rank_host_and_line(failed):
    report = found(failed("exception") / "job.log")
    assert (report["id"], report["ranks"], len(report["hosts"])) == ("exception", [1], 1)
    assert "KeyError: 'labels'" in report["cause"]
    frame, error = (item["text"] for item in report["evidence"])
    line = int(re.search(r'train.py", line (\d+)', frame)[1])
    assert '{}["labels"]' in jobs.SCRIPT.read_text().splitlines()[line - 1]
    assert error.endswith("KeyError: 'labels'")
    assert (
        verdict(failed("exception") / "ranks") == verdict(failed("exception")) == ("exception", [1])
    )


def test_the_command_imports_no_torch_and_exits_with_1(failed):
    command = ("-X", "importtime", "-m", "everyrank", "diagnose", failed("exception") / "job.log")
    status, output = processes.python(*command)
    assert status == 1 and "Culprit:   rank 1" in output
    assert "everyrank.diagnose.logs" in output and not re.search(r"\| +(torch|numpy)\b", output)


DRESSED = {
    "colours": lambda line: f"\x1b[31m{line.replace('Error', chr(27) + '[1mError')}\x1b[0m",
    "srun's labels": lambda line: f" 7: {line}",
    "kubectl's prefixes": lambda line: f"[pod/job-0/main] 2026-12-01T03:12:44.123Z {line}",
    "holes": lambda line: f"\0\0\0\n{line}" if "step" in line else line,
    "Windows": lambda line: f"{line}\r",
    "a progress bar": lambda line: f" 10%|█  | 1/10\r 20%|██ | 2/10\r{line}",
    "another rank's half line": lambda line: re.sub(r"^(?=.*\[rank1)", "[rank0]: loss 0.", line),
}


@pytest.mark.parametrize("dress", DRESSED)
def test_prefixes_and_colours_change_nothing(dress, failed, tmp_path):
    lines = (failed("exception") / "job.log").read_text().splitlines()
    (tmp_path / "job.log").write_bytes("\n".join(map(DRESSED[dress], lines)).encode() + b"\xff\n")
    report = found(tmp_path / "job.log")
    assert (report["ranks"], report["cause"][-18:]) == ([1], "KeyError: 'labels'")
    assert report["hosts"]


def test_the_edges_of_blocks_and_compression_change_nothing(failed, tmp_path, monkeypatch):
    whole = found(log := failed("exception") / "job.log")
    (packed := tmp_path / "job.log.gz").write_bytes(gzip.compress(log.read_bytes()))
    assert verdict(packed) == ("exception", [1])
    monkeypatch.setattr(scanning, "_BLOCK", 200)
    assert found(log) == whole


def test_a_hang_blames_nobody_until_there_is_evidence(failed, tmp_path):
    folder = failed("hang")
    report = found(folder / "job.log")
    assert (report["id"], report["ranks"]) == ("gloo-timeout", [])
    assert report["noticed"] and 1 not in report["noticed"] and "--tee 3" in report["fix"]
    assert verdict(folder / "ranks") == ("absent-rank", [1])  # by its stack dump
    # torchrun's "Root Cause" is a rank that waited.
    (tmp_path / "end.log").write_text(
        (folder / "job.log").read_text().split("ChildFailedError")[-1]
    )
    assert verdict(tmp_path / "end.log") == ("child-failed", [])


@full
@pytest.mark.rotates(1)
@pytest.mark.parametrize(
    ("fault", "entry"), [("sigkill", "sigkill"), ("segfault", "sigsegv"), ("early", "missing-file")]
)
def test_a_rank_with_no_traceback_of_its_own_is_named_by_its_exit(fault, entry, failed):
    assert verdict(failed(fault) / "job.log") == verdict(failed(fault)) == (entry, [1])


@full
def test_a_healthy_job_has_no_fault(failed):
    assert verdict(failed("none")) == (None, [])


@full
def test_debug_mode_names_the_rank_that_differs_from_most(tmp_path):
    env = {**processes.ENV, "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    log = jobs.run(tmp_path, "mismatch", env=env) / "job.log"
    # torchrun may stop a rank before it has printed its error, and two ranks have no majority.
    everyone_spoke = log.read_text().count("Detected mismatch") == 3
    assert verdict(log) == ("mismatch", [1] if everyone_spoke else [])


def fail_on_rank_1(how):
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        return how()
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("how", "entry"),
    [(lambda: 1 / 0, "exception"), (lambda: __import__("signal").raise_signal(9), "sigkill")],
)
def test_our_launcher_gives_a_command_that_names_the_same_rank(how, entry, tmp_path, capsys):
    run = everyrank.start("test", argv=["--device", "cpu", "--out", str(tmp_path / "my run")])
    with pytest.raises(everyrank.RankFailure) as caught:
        run.launch(fail_on_rank_1, how)
    with pytest.raises(SystemExit):
        sys.excepthook(caught.type, caught.value, None)
    command = shlex.split(capsys.readouterr().err.splitlines()[-1].partition("run: ")[2])
    assert command[:2] == ["everyrank", "diagnose"]
    assert verdict(*command[2:]) == (entry, [1])


PROGRAM = """
import everyrank
from tests.diagnose.test_logs import fail_on_rank_1

everyrank.start("test").launch(fail_on_rank_1, lambda: 1 / 0)
"""


@full
def test_one_of_our_programs_under_torchrun_as_the_slurm_recipe_starts_it(tmp_path):
    (tmp_path / "main.py").write_text(PROGRAM)
    env = {**processes.ENV, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] "}
    options = ("--tee", 3, "--log-dir", tmp_path / "ranks", "main.py", "--device", "cpu")
    (tmp_path / "job.log").write_text(processes.torchrun(tmp_path, 3, *options, env=env)[1])
    assert verdict(tmp_path / "job.log") == verdict(tmp_path) == ("exception", [1])


def summary(*failures):
    """torchrun's closing block, from (rank, exit code). The last is its root cause."""
    blocks = [
        f"[0]:\n  time      : 2026-12-01_03:12:44\n  host      : node{rank // 8}\n"
        f"  rank      : {rank} (local_rank: {rank % 8})\n  exitcode  : {code} (pid: {100 + rank})\n"
        for rank, code in failures
    ]
    return "".join(blocks[:-1]) + "Root Cause (first observed failure):\n" + blocks[-1]


def raised(rank, error):
    prefix = "" if rank is None else f"[rank{rank}]: "
    lines = ("Traceback (most recent call last):", '  File "train.py", line 9, in main', error)
    return "".join(f"{prefix}{line}\n" for line in lines)


def watchdog(rank, group="0(default_pg)", call="ALLREDUCE"):
    start = f"[rank{rank}]:[E1201 03:12:44 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID {group} Rank 0]"
    return (
        f"{start} Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType={call}, "
        f"NumelIn=4)\n{start} failure detected: last enqueued work: 5, last completed work: 4\n"
    )


def signalled(rank):
    return (
        f"[rank{rank}]:[E1201 03:12:44 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank "
        f"{rank}] Got a dump signal. Last enqueued NCCL work: 4, last completed NCCL work: 4.\n"
    )


CLOSED = "RuntimeError: Connection closed by peer [10.0.0.2]:4711"
STEPS = "step\n" * 600
STOPPED = "slurmstepd: error: *** JOB 1 ON node0 CANCELLED AT 03:12:44 DUE TO {} ***\n"
CASES = {
    "the witness is printed first": (
        raised(0, CLOSED) + summary((0, 1)) + raised(9, "data.BadShard: 12") + summary((9, 1)),
        ("exception", [9]),
    ),
    "a witness raises again as it cleans up": (
        raised(0, CLOSED) + raised(0, "ValueError: no checkpoint") + summary((0, 1)),
        ("peer-gone", []),
    ),
    "a witness crashes on its way out": (
        raised(0, CLOSED) + summary((0, -11)),
        ("peer-gone", []),
    ),
    "a library hides the closed connection": (
        raised(0, "SaveError: failed") + summary((0, 1), (1, -9)),
        ("sigkill", [1]),
    ),
    "torchrun kills a rank that will not stop": (
        watchdog(0) + "Sending process 101 closing signal SIGTERM\n" + summary((1, -9), (0, -6)),
        ("nccl-timeout", []),
    ),
    "a rank raises when torchrun stops it": (
        watchdog(0)
        + "Sending process 101 closing signal SIGTERM\n"
        + raised(1, "trainer.Shutdown: saved")
        + summary((1, 1), (0, -6)),
        ("nccl-timeout", []),
    ),
    "a witness with only a launcher's prefix raises again": (
        (raised(0, CLOSED) + raised(0, "KeyError: 3")).replace("[rank0]:", "[rank 0]")
        + summary((0, 1)),
        ("peer-gone", []),
    ),
    "a rank survives a lost connection, and then fails by itself": (
        raised(1, CLOSED).replace("[rank1]:", "[rank 1]") + raised(1, "KeyError: 3"),
        ("exception", [1]),
    ),
    "the watchdog's abort, with nothing else": (summary((1, -15), (0, -6)), ("sigabrt", [])),
    "an error that was caught long before a hang": (
        raised(None, "OSError: retrying") + STEPS + watchdog(0) + summary((0, -6)),
        ("nccl-timeout", []),
    ),
    "an error that was caught in a job that ended well": (
        "[rank 1] CUDA out of memory, so this batch is skipped\n" + STEPS,
        (None, []),
    ),
    "an error that Python ignored at the end": (
        "Exception ignored in: <function __del__>\n" + raised(None, "AttributeError: close"),
        (None, []),
    ),
    "words that only look like errors": (
        "rank 0 raised the learning rate\nMean Squared Error: 0.3\n[rank1]: Loss: 0.2\n",
        (None, []),
    ),
    "tracebacks with no ranks, as old releases print them": (
        raised(None, "KeyError: 3") + raised(None, CLOSED) + summary((1, 1), (0, 1)),
        ("exception", []),
    ),
    "only a local rank": ("[default1]:KeyError: 3\n", ("exception", [])),
    "the same error on every rank": (
        raised(0, "KeyError: 3") + raised(1, "KeyError: 3"),
        ("exception", [0, 1]),
    ),
    "errors after a preemption": (
        STOPPED.format("PREEMPTION") + raised(1, "ValueError: closed") + summary((0, -9)),
        ("preempted", []),
    ),
    "the time limit after an error": (
        raised(1, "KeyError: 3") + STOPPED.format("TIME LIMIT"),
        ("exception", [1]),
    ),
    "Slurm explains a SIGKILL": (
        summary((9, -9)) + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n",
        ("slurm-out-of-memory", [9]),
    ),
    "our recipe starts again": (
        STOPPED.format("PREEMPTION") + "[rank 0] doctor: 1,024 ranks\n" + raised(2, "KeyError: 3"),
        ("exception", [2]),
    ),
    "a rank has queued less": (watchdog(0) + watchdog(2) + signalled(1), ("absent-rank", [1])),
    "it has, but it waits in another group": (
        watchdog(0) + watchdog(2) + watchdog(1, "3") + signalled(1),
        ("nccl-timeout", []),
    ),
    "most ranks have": (watchdog(0) + signalled(1) + signalled(2), ("nccl-timeout", [])),
    "a rank times out in another call": (
        watchdog(0) + watchdog(1, call="BROADCAST") + watchdog(2),
        ("mismatch", [1]),
    ),
    "it does, but few of the ranks have spoken": (
        watchdog(0) + watchdog(1, call="BROADCAST") + watchdog(7),
        ("mismatch", []),
    ),
    "a monitored barrier of a smaller group": (
        raised(4, "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 5 ms"),
        ("absent-rank", []),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rank_is_named_only_on_evidence(case, tmp_path):
    log, expected = CASES[case]
    (tmp_path / "job.log").write_text(log)
    assert verdict(tmp_path / "job.log") == expected


def test_a_files_name_gives_its_rank_but_not_a_nodes_or_a_local_one(tmp_path):
    for name, ranks in {"rank_12.err": [12], "node_rank1.log": [], "local-rank3.log": []}.items():
        (tmp_path / name).write_text(raised(None, "KeyError: 3"))
        assert verdict(tmp_path / name) == ("exception", ranks)


def test_a_folder_gives_its_last_attempt_and_no_source_code(tmp_path):
    for attempt, rank in ((2, 0), (10, 1)):
        (folder := tmp_path / f"attempt_{attempt}" / str(rank)).mkdir(parents=True)
        (folder / "stderr.log").write_text(raised(8 + rank, "KeyError: 3"))
    (tmp_path / "train.py").write_text('print("DUE TO TIME LIMIT")')
    (tmp_path / "model.pt").write_bytes(b"PK\0\0 DUE TO TIME LIMIT")
    assert verdict(tmp_path) == ("exception", [9])


def test_a_log_cannot_send_commands_to_the_terminal(tmp_path):
    (tmp_path / "job.log").write_text(raised(1, "KeyError: \x1b]0;title\x07\x9b2J"))
    status, output = jobs.printed(tmp_path / "job.log")
    assert status == 1 and "title" in output and not re.search("[\x1b\x07\x9b]", output)


def test_bad_input_gets_one_line_and_status_2(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    (tmp_path / "wide.log").write_text("KeyError: 3", encoding="utf-16")
    (tmp_path / "cut.log.gz").write_bytes(gzip.compress(b"step\n" * 9999)[:-20])
    (tmp_path / "blank.log").touch()
    names = ("absent", "empty", "blank.log", "wide.log", "cut.log.gz")
    for arguments in ([], [""], ["--jsno", tmp_path], *([tmp_path / name] for name in names)):
        assert jobs.printed(*arguments) == (2, "")
        assert re.fullmatch(r"error: .+\n", capsys.readouterr().err)
