"""``everyrank doctor`` on one machine. tests/clusters/test_doctor.py has it on several."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from everyrank import catalog, doctor
from everyrank.doctor import facts, jobs, network, rendezvous, report, stages, supervisor
from everyrank.doctor.machines import Machines
from everyrank.doctor.storage import StorageProbe
from tests import processes
from tests.doctoring import DOCTOR, ENV, faults, planted, reports, said, skipped

JOB = jobs.RankInfo("alone", 3, "cpu", 5.0, None, 0.0)
RANK = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
STUCK = "import os, time; open(os.environ['ARRIVED'], 'a').write('.'); time.sleep(600)"


def alone(*flags, env=None):
    status, output = processes.finished(*DOCTOR, "--json", *flags, env=ENV | (env or {}))
    (only,) = reports(output)
    assert status == int(not only["passed"]) and len(output.splitlines()) == 1
    return only


# Whole runs


def test_alone_it_passes_on_loopback_only_and_leaves_nothing_behind(tmp_path):
    shared = tmp_path / "données 1"
    shared.mkdir()
    theirs = {shared / name for name in (".everyrank-doctor-0-0", ".everyrank-doctor-0-0.partial")}
    for path in theirs:  # of another job, or of nobody's: only the names look like ours
        path.touch()
    env = ENV | {"GLOO_SOCKET_IFNAME": "of-the-cluster"}
    addresses, members = set(), set()
    with processes.started(*DOCTOR, "--json", "--shared", shared, env=env) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in processes.family(process):
                    members.add(member)
                    addresses |= {link.laddr.ip for link in member.net_connections() if link.laddr}
            time.sleep(0.05)
        found = json.loads(process.stdout.read())
    assert process.returncode == 0 and found["passed"], found
    assert addresses and all(map(network.is_loopback, addresses))
    assert not processes.survivors(members) and set(shared.iterdir()) == theirs
    assert {finding["check"] for finding in found["findings"]} == set(report.CHECKS) - {"start"}
    assert skipped(found) == ["links"]
    assert (found["launcher"], found["world_size"], found["backend"]) == ("alone", 2, "gloo")
    assert found["metrics"]["bandwidth_gbit"] > 0 and len(found["metrics"]["best_gflops"]) == 2

    guide = (catalog.ROOT / "guides/doctor.md").read_text(encoding="utf-8")
    names = [*report.CHECKS, *found, *found["metrics"], *found["findings"][0]]
    assert [name for name in names if f"`{name}`" not in guide] == []


def test_it_names_the_rank_with_wrong_data_in_each_collective(tmp_path):
    corrupt = """
    if '"rank": 1,' in sys.argv[1]:
        import torch
        equal = torch.equal
        def after_a_flipped_bit(got, right):
            got.view(torch.int64).view(-1)[-1] ^= 1
            return equal(got, right)
        torch.equal = after_a_flipped_bit
    """
    env = planted(tmp_path / "fault", corrupt)
    found = alone("--shared", tmp_path / "absent", "--min-bandwidth", 99_999, env=env)
    assert faults(found) == [("storage", [0]), *[("collectives", [1])] * 6, ("bandwidth", [])]
    assert "reduce_scatter gave a wrong result on rank 1" in said(found, "collectives")
    assert "cannot write in" in said(found, "storage")


@pytest.mark.full
def test_one_rank_has_no_bandwidth():
    found = alone("--nproc", 1)
    assert found["passed"] and skipped(found) == ["storage", "links", "bandwidth"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("sys.modules['torch'] = None", "exited with status 1: ModuleNotFoundError"),
        ("import os; os.kill(os.getpid(), 9)", "was killed by signal 9"),
    ],
)
def test_a_probe_that_cannot_start_is_a_finding(tmp_path, code, cause):
    found = alone(env=planted(tmp_path / "fault", code))
    assert faults(found) == [("start", [0]), ("start", [1])]
    assert cause in said(found, "start")


def stuck(tmp_path):
    return planted(tmp_path / "fault", STUCK) | {"ARRIVED": str(tmp_path / "arrived")}


def test_a_probe_that_is_stuck_is_ended(tmp_path, monkeypatch, capsys):
    for name, value in stuck(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(supervisor, "STARTUP", 0)
    before = set(psutil.Process().children())
    assert doctor.main(["--device", "cpu", "--timeout", "1"]) == 1
    output = capsys.readouterr().out
    assert "FAIL  start        the probe of rank 0 did not answer for 1 s" in output
    assert "Fix: Make python -c 'import torch' work" in output and "Failed: start." in output
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGTERM", -15), ("SIGKILL", -9)])
def test_a_signal_leaves_no_probe_behind(tmp_path, sent, status):
    (tmp_path / "torch.py").write_text(STUCK)
    arrived = tmp_path / "arrived"
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{catalog.ROOT}", "ARRIVED": str(arrived)}
    with processes.started(*DOCTOR, env=ENV | env | {"TMPDIR": str(tmp_path)}) as process:
        while not arrived.exists() or arrived.read_text() != "..":
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        members = processes.family(process)
        process.send_signal(getattr(signal, sent))
        assert process.wait(30) == status and "Traceback" not in process.stdout.read()
    assert len(members) == 3 and not processes.survivors(members)


# Flags and launchers


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--timeout", "nan"], {}, "--timeout"),
        (["--nproc", "0"], {}, "--nproc"),
        (["--shared", ""], {}, "the path is empty"),
        (["--device", "tpu"], {}, "--device"),
        (["--jsn"], {}, "--jsn"),
        ([], {"RANK": "0"}, "WORLD_SIZE is not set"),
        ([], RANK | {"RANK": "4"}, "RANK must be a number from 0 to 3"),
        ([], RANK | {"MASTER_PORT": "http"}, "MASTER_PORT must be a number"),
        ([], RANK | {"MASTER_ADDR": " "}, "MASTER_ADDR is not set"),
        (["--nproc", "2"], RANK, "a launcher started the ranks"),
    ],
)
def test_bad_input_is_refused_before_any_probe_starts(flags, env, message, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.delattr(subprocess, "Popen")
    assert doctor.main(flags) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def job_of(env):
    return jobs.from_environment(env, doctor._parse(["--device", "cpu"]))


def test_the_launcher_is_told_from_the_environment():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
    step = batch | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_ID": "0", "SLURM_PROCID": "5"}
    step |= {"SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "gpu[03-05,09],cpu1"}
    assert job_of(batch).launcher == "alone"
    task = job_of(step)
    assert (task.launcher, task.rank, task.world_size, task.address) == ("srun", 5, 8, "gpu03")
    assert job_of(step | {"SLURM_STEP_ID": "1"}).port != task.port
    assert job_of(step | {"MASTER_PORT": "1234"}).port == 1234
    inner = job_of(step | RANK | {"TORCHELASTIC_RUN_ID": "7"})
    assert (inner.launcher, inner.rank, inner.world_size) == ("torchrun", 1, 4)


def test_a_pod_that_exports_a_world_of_one_is_checked_alone():
    pod = RANK | {"RANK": "0", "WORLD_SIZE": "1"}
    assert (job_of(pod).launcher, job_of(pod).world_size) == ("alone", 2)
    assert job_of(pod | {"LOCAL_RANK": "0"}).launcher == "environment"


def test_on_one_machine_its_own_store_is_on_loopback():
    named = RANK | {"MASTER_ADDR": "gpu03"}
    task = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    task |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "gpu03"}
    for env, address, one_machine in [
        (named | {"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1", True),
        (named | {"LOCAL_WORLD_SIZE": "2"}, "gpu03", False),
        (named | {"LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_USE_AGENT_STORE": "True"}, "gpu03", True),
        (RANK | {"MASTER_ADDR": "127.0.1.1"}, "127.0.0.1", True),
        (task | {"SLURM_STEP_NUM_NODES": "1"}, "127.0.0.1", True),
        (task | {"SLURM_STEP_NUM_NODES": "2"}, "gpu03", False),
    ]:
        assert (job_of(env).address, job_of(env).one_machine) == (address, one_machine), env


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 1000, 1001])
def test_every_link_is_timed_once_while_its_ends_do_nothing_else(nodes):
    turns = network.turns(nodes)
    assert len(turns) <= 3
    assert sorted(node for senders in turns for node in senders) == list(range(nodes))
    for senders in turns:
        assert set(senders).isdisjoint((node + 1) % nodes for node in senders)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("login,gpu[1-2]", "login"), ("rack[1-2]-n[07,09]", "rack1-n07")],
)
def test_the_first_host_of_a_slurm_list(nodes, first):
    assert jobs.first_host(nodes) == first


# The rendezvous, with a thread for each rank


@pytest.fixture
def meet(tmp_path, monkeypatch):
    """Runs one stage on the given ranks, and returns the findings of each."""
    monkeypatch.setattr(rendezvous, "GRACE", 0.5)

    def run(ranks, work=lambda rank: rank, leaves=None, timeout=5):
        def one(rank):
            job = replace(JOB, rank=rank, timeout=timeout, store_file=str(tmp_path / "store"))
            heard = []
            mine = rendezvous.Rendezvous(job, lambda findings=(), **_: heard.extend(findings))
            try:
                mine.open()
                if rank != leaves:
                    mine.stage("speed", lambda: work(rank), judge, "a fix")
            except rendezvous.Ended as end:
                heard.extend(end.findings)
            return heard[-1]

        def judge(results):
            return rendezvous.Verdict([report.ok("speed", str(results))])

        with ThreadPoolExecutor(len(ranks)) as pool:
            return list(pool.map(one, ranks))

    return run


def test_a_restart_is_not_misled_by_the_keys_of_earlier_starts(meet):
    assert {f.message for f in meet([0, 1, 2])} == {"{0: 0, 1: 1, 2: 2}"}
    assert {f.message for f in meet([0, 1], timeout=1)} == {"rank 2 of 3 did not come within 1 s"}
    assert {f.message for f in meet([0, 1, 2], lambda rank: -rank)} == {"{0: 0, 1: -1, 2: -2}"}


def test_every_rank_hears_whose_work_raised_or_is_stuck(meet):
    released = threading.Event()
    found = meet([0, 1, 2], lambda rank: released.wait() if rank == 2 else 1 / rank, timeout=1)
    released.set()
    assert found[0] == found[1] == found[2] and found[0].ranks == [0, 2]
    assert found[0].message == "rank 2: no answer within 1 s; rank 0: division by zero"


def test_a_rank_that_falls_silent_is_named(meet):
    found = meet([0, 1, 2], leaves=1, timeout=1)
    assert found[0] == found[2] and found[0].message.startswith("rank 1 stopped answering")


def test_the_others_speak_for_themselves_when_rank_0_falls_silent(meet):
    found = meet([0, 1, 2], leaves=0, timeout=1)
    assert found[2].message.startswith("rank 2 lost touch with rank 0") and found[2].ranks == [0]


def test_world_sizes_that_differ():
    (finding,) = rendezvous.judge_arrivals([[0, 3, "a"], [1, 3, "a"], [2, 4, "b"]], JOB)
    assert finding.message == "WORLD_SIZE is 3 on rank 0, but 4 on rank 2"


# Judging made-up facts, which is all that tests the GPU checks without a GPU


def cluster(changes=None, gpus=True, nodes=2):
    """Two ranks on each node, healthy but for ``changes`` to the last one."""
    real = facts.gather(JOB)
    ranks = {}
    for rank in range(2 * nodes):
        card = {"index": rank % 2, "name": "H100", "uuid": f"GPU-{rank}"}
        made_up = {
            **{"rank": rank, "local_rank": rank % 2, "node": rank // 2, "host": f"n{rank // 2}"},
            **{"cores": [0, 1], "shm_bytes": 2**33, "open_files": 65_536, "variables": {}},
            **{"address": f"10.0.0.{rank // 2}", "interface": "eth0", "route": "eth0"},
            **{"mtu": 9000, "unknown_interfaces": [], "nccl_interfaces": None},
            **{"gpu": gpu(**card) if gpus else None, "gpus": 2 * gpus, "asked_device": "auto"},
            **{"cuda": "13.0", "nccl": "2.28.9", "driver": "580.65" if gpus else None},
        }
        assert made_up.keys() <= real.keys()
        ranks[rank] = real | made_up
    ranks[rank] |= changes or {}
    return Machines(ranks)


def gpu(**changes):
    card = {"index": 1, "name": "H100", "uuid": "GPU-3", "free_bytes": 79e9, "total_bytes": 80e9}
    return card | changes


def judged(machines):
    return [(f.check, f.status, f.ranks) for f in machines.findings() if f.status != "ok"]


@pytest.fixture(autouse=True)
def _no_lookup_of_the_host_name(monkeypatch):
    monkeypatch.setattr(network, "_own_address", lambda: "127.0.0.1")


@pytest.mark.parametrize(("gpus", "backend"), [(True, "nccl"), (False, "gloo")])
def test_healthy_facts_give_no_finding(gpus, backend):
    machines = cluster(gpus=gpus)
    assert judged(machines) == [] and machines.backend == backend


@pytest.mark.parametrize(
    ("changes", "check", "status", "ranks"),
    [
        ({"torch": "2.11.0"}, "versions", "failure", [3]),
        ({"cuda": "12.8"}, "versions", "failure", [3]),
        ({"nccl": "2.27.3"}, "versions", "failure", [3]),
        ({"python": "3.99.0"}, "versions", "warning", [3]),
        ({"driver": "570.1"}, "versions", "warning", [3]),
        ({"variables": {"NCCL_ALGO": "Ring"}}, "versions", "warning", [3]),
        ({"gpu": None, "gpus": 0}, "devices", "failure", [3]),
        ({"gpu": gpu(uuid="GPU-2")}, "devices", "failure", [2, 3]),
        ({"gpu": gpu(name="A100")}, "devices", "warning", [3]),
        ({"gpu": gpu(free_bytes=9e9)}, "devices", "warning", [3]),
        ({"gpus": 8}, "devices", "warning", [3]),
        ({"local_rank": 0}, "layout", "warning", [2, 3]),
        ({"shm_bytes": 64 * 2**20}, "shm", "warning", [3]),
        ({"shm_bytes": 0}, "shm", "failure", [3]),
        ({"open_files": 1024}, "open_files", "warning", [3]),
        ({"open_files": 100}, "open_files", "failure", [3]),
        ({"address": "127.0.1.1"}, "interface", "failure", [3]),
        ({"nccl_interfaces": []}, "interface", "failure", [3]),
        ({"nccl_interfaces": ["lo"]}, "interface", "failure", [3]),
        ({"mtu": 1500}, "interface", "warning", [3]),
    ],
)
def test_one_odd_fact_gives_one_finding(changes, check, status, ranks):
    assert judged(cluster(changes)) == [(check, status, ranks)]


def test_one_machine_may_share_a_gpu_and_use_loopback():
    machines = cluster({"gpu": gpu(uuid="GPU-0"), "address": "127.0.0.1"}, nodes=1)
    assert judged(machines) == [("devices", "warning", [0, 1])] and machines.backend == "gloo"


def test_cuda_never_falls_back_to_the_cpu():
    machines = cluster({"asked_device": "cuda"}, gpus=False)
    assert judged(machines) == [("devices", "failure", [0, 1, 2, 3])]


def test_a_finding_stays_short_on_a_thousand_ranks():
    machines = cluster(nodes=500)
    for rank in range(0, 1000, 3):
        machines.ranks[rank] |= {"torch": "2.11.0"}
    (finding,) = (f for f in machines.findings() if f.status != "ok")
    assert len(finding.ranks) == 334 and len(finding.message) < 300


@pytest.mark.parametrize(
    ("device", "last", "status"),
    [
        ("cpu", (60, 30), "ok"),
        ("cpu", (100, 2), "warning"),  # a busy machine, however busy
        ("cpu", (9, 9), "failure"),
        ("cuda", (70, 70), "warning"),
    ],
)
def test_a_slow_rank(device, last, status):
    plan = {"device": device, "hosts": "abc"}
    typical = (100, 80 if device == "cpu" else 99)
    (finding,) = stages.judge_speeds({0: typical, 1: typical, 2: last}, plan).findings
    assert (finding.status, finding.ranks) == (status, [] if status == "ok" else [2])


@pytest.mark.parametrize(
    ("setting", "matches"),
    [("eth", ["eth1", "eth10"]), ("=eth1", ["eth1"]), ("^lo,eth", ["ib0"]), ("en", [])],
)
def test_nccl_interface_patterns(setting, matches):
    assert network.nccl_matches(setting, ["lo", "eth1", "eth10", "ib0"]) == matches


def test_storage_waits_for_a_file_that_shows_late(tmp_path):
    probe = StorageProbe(str(tmp_path), "a/rendezvous")
    probe.write(0)
    StorageProbe(str(tmp_path), "another/job").write(1)
    assert probe.missing([0, 1], 0) == [1]
    threading.Timer(0.1, probe.write, [1]).start()
    assert probe.missing([0, 1], 30) == []


def test_the_guide_has_every_flag(capsys):
    with pytest.raises(SystemExit):
        doctor.main(["--help"])
    flags = set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) - {"--help"}
    guide = (catalog.ROOT / "guides/doctor.md").read_text(encoding="utf-8")
    assert flags == set(re.findall(r"^\| `(--[a-z-]+)", guide, re.MULTILINE))
