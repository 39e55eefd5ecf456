"""``everyrank doctor`` on nodes that are network namespaces, healthy and with planted faults."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests import doctoring, namespaces, processes
from tests.clusters import slurm
from tests.doctoring import DOCTOR, ENV, faults, planted, reports, said, skipped
from tests.outside import tool

pytestmark = pytest.mark.clusters
#: For faults that the doctor can only wait out. It has to cover the skew of the ranks' starts.
SHORT = ("--timeout", 6)
#: A run that takes longer than this has hung.
PATIENCE = 120
BUSY = (sys.executable, "-c", "while True: pass")


@pytest.fixture
def nodes(tmp_path):
    with namespaces.nodes(tmp_path, 3) as made:
        yield made


def rank(number, node=None, setup="true", **env):
    """One process of a job. ``setup`` is a shell command that only this process feels."""
    return number if node is None else node, setup, {"RANK": number, **env}


def run(nodes, ranks, *flags, world_size=None, command=(*DOCTOR, "--json")):
    """Each process's exit status and output."""
    job = {"MASTER_ADDR": nodes[0].address, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
    job["WORLD_SIZE"] = world_size or len(ranks)
    with ExitStack() as cleanup:
        started = []
        for node, setup, variables in ranks:
            env = {k: str(v) for k, v in (ENV | job | variables).items() if v is not None}
            shell = ("sh", "-c", f'hostname node{node} && {setup} && exec "$@"', "-")
            inside = nodes[node].command("unshare", "--uts", "--mount", *shell, *command, *flags)
            started.append(cleanup.enter_context(processes.started(*inside, env=env)))
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in started]
    return [process.returncode for process in started], outputs


def examine(nodes, ranks, *flags, **options):
    """Rank 0's report. It must be the only one, and every rank must exit as it says."""
    statuses, outputs = run(nodes, ranks, *flags, **options)
    (report,) = reports("".join(outputs))
    assert report["rank"] == 0 and set(statuses) == {int(not report["passed"])}, outputs
    return report


def drop_packets(source, target):
    """Send them to a hardware address that nobody has. Like a firewall, that gives no answer."""
    neighbour = f"{target.address} lladdr 02:00:00:00:00:01 dev eth0 nud permanent"
    namespaces.ip(f"-n {source.namespace} neighbour replace {neighbour}")


@pytest.mark.full
def test_a_healthy_cluster_has_no_failure_even_when_it_is_busy(nodes, tmp_path):
    with ExitStack() as cleanup:
        for _ in os.sched_getaffinity(0):
            cleanup.enter_context(processes.started(*BUSY))
        report = examine(nodes, [rank(0), rank(1), rank(2)], "--shared", tmp_path)
    assert faults(report) == [] and skipped(report) == []
    assert "3 nodes with 1 rank" in said(report, "layout")
    assert f"eth0 ({nodes[2].address})" in said(report, "interface")
    links = [(link["from"], link["to"]) for link in report["metrics"]["links"]]
    assert links == [(0, 1), (1, 2), (2, 0)]
    assert not list(tmp_path.glob(".everyrank*"))


def test_a_blocked_link_is_named_by_its_two_ends(nodes):
    drop_packets(nodes[1], nodes[2])
    report = examine(nodes, [rank(0), rank(1), rank(2)], *SHORT)
    assert faults(report) == [("links", [1, 2])]
    expected = f"rank 1 (node1) cannot reach rank 2 (node2) at {nodes[2].address}: no reply"
    assert expected in said(report, "links")
    assert "collectives" in skipped(report)


def test_wrong_interfaces_and_small_limits(nodes):
    ranks = [
        rank(0, setup="mount -t tmpfs -o size=16m tmpfs /dev/shm"),
        rank(1, setup="ulimit -n 100", GLOO_SOCKET_IFNAME="ens5"),
        rank(2, GLOO_SOCKET_IFNAME=None),
    ]
    report = examine(nodes, ranks)
    expected = [("shm", [0]), ("open_files", [1]), ("interface", [1]), ("interface", [2])]
    assert faults(report) == expected
    assert "/dev/shm has 16 MiB free" in said(report, "shm")
    for text in ("names 'ens5'", "gloo would listen on loopback", "export GLOO_SOCKET_IFNAME=eth0"):
        assert text in said(report, "interface")


def test_a_node_with_its_own_disk_another_torch_and_a_slow_processor(nodes, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    fault = planted(tmp_path / "fault", doctoring.OTHER_TORCH + doctoring.SLOW_PROCESSOR)
    odd = rank(2, setup='mount -t tmpfs tmpfs "$SHARED"', SHARED=shared, **fault)
    report = examine(nodes, [rank(0), rank(1), odd], "--shared", shared, *SHORT)
    assert faults(report) == [("versions", [2]), ("storage", [2]), ("speed", [2])]
    assert "2.11.0 on rank 2 (node2)" in said(report, "versions")
    assert "is not shared" in said(report, "storage") and not any(shared.iterdir())


def test_a_wrong_layout_a_slow_link_and_a_shared_core_get_warnings(nodes, tmp_path):
    limit = "qdisc add dev eth0 root tbf rate 50mbit burst 32kb latency 100ms"
    subprocess.run(nodes[1].command(tool("tc"), *limit.split()), check=True)
    busy = planted(tmp_path / "fault", doctoring.SHARED_CORE)
    ranks = [rank(0, LOCAL_RANK=0), rank(1, LOCAL_RANK=0, **busy), rank(2, node=0, LOCAL_RANK=0)]
    report = examine(nodes, ranks)
    assert report["passed"] and ("bandwidth", []) in faults(report, "warning")
    assert 1 in dict(faults(report, "warning"))["speed"]
    for text in ("unequal numbers", "not consecutive: ranks 0, 2", "LOCAL_RANK does not count"):
        assert text in said(report, "layout")
    assert "from rank 1 (node1) to rank 0 (node0)" in said(report, "bandwidth")
    gbit = {(link["from"], link["to"]): link["gbit"] for link in report["metrics"]["links"]}
    assert gbit[1, 0] < 0.06 < gbit[0, 1]
    assert report["metrics"]["bandwidth_gbit"] < 0.06


def test_a_rank_that_never_comes_and_one_that_is_cut_off(nodes):
    drop_packets(nodes[2], nodes[0])
    statuses, outputs = run(nodes, [rank(0), rank(1), rank(2)], *SHORT, world_size=4)
    first, cut_off = reports("".join(outputs))
    assert statuses == [1, 1, 1] and faults(first) == [("rendezvous", [2, 3])]
    assert "ranks 2, 3 of 4 did not come within 6 s" in said(first, "rendezvous")
    assert "Rank 0 prints the report" in outputs[1]
    assert f"rank 2 found no store at {nodes[0].address}:29500" in said(cut_off, "rendezvous")


def test_under_srun_it_needs_no_address_or_port(tmp_path):
    with slurm.cluster(tmp_path, GresTypes="gpu") as cluster:
        srun = ("srun", "--nodes=2", "--export=ALL,GLOO_SOCKET_IFNAME=eth0")
        (report,) = reports(cluster.call(*srun, *DOCTOR, "--json", "--shared", tmp_path))
    assert report["passed"] and report["launcher"] == "srun" and skipped(report) == []
    assert [facts["host"] for facts in report["ranks"]] == ["node1", "node2"]


@pytest.mark.full
def test_ranks_on_one_node_listen_on_loopback_whatever_their_master_address(nodes):
    ranks = [rank(i, node=0, LOCAL_WORLD_SIZE=2, GLOO_SOCKET_IFNAME=None) for i in (0, 1)]
    listening = set()
    with ThreadPoolExecutor(1) as pool:
        report = pool.submit(examine, nodes, ranks)
        while not report.done():
            sockets = subprocess.check_output(nodes[0].command("ss", "-Hltn"), text=True)
            listening |= {line.split()[3] for line in sockets.splitlines()}
            time.sleep(0.05)
    assert report.result()["passed"] and "127.0.0.1:29500" in listening
    assert all(address.startswith("127.0.0.1:") for address in listening), listening


@pytest.mark.full
def test_under_torchrun_the_report_is_out_before_the_failure_ends_the_job(nodes):
    commands = [(*DOCTOR[1:], "--json", "--timeout", 20, "--shared", node.disk) for node in nodes]
    (first, output), (second, _) = namespaces.torchrun(nodes, 4, commands)
    (report,) = reports(output)
    assert first and second and faults(report) == [("storage", [0, 2])]
    assert "2 nodes with 2 ranks" in said(report, "layout")


@pytest.mark.full
def test_a_script_can_call_it_before_and_inside_its_process_group(nodes, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, torch.distributed as dist\n"
        "from everyrank import doctor\n"
        "assert doctor.main(['--device', 'cpu']) == 0\n"
        "dist.init_process_group('gloo')\n"
        "assert doctor.main(['--device', 'cpu']) == 0\n"
        "dist.all_reduce(ones := torch.ones(1))\n"
        "assert ones == 2\n"
        "dist.destroy_process_group()\n"
    )
    statuses, outputs = run(nodes, [rank(0), rank(1)], command=(sys.executable, script))
    assert statuses == [0, 0] and outputs[0].count("doctor: 2 ranks") == 2, outputs


@pytest.mark.full
def test_two_nodes_that_both_claim_rank_0(nodes):
    statuses, outputs = run(nodes, [rank(0), rank(0, node=1)], *SHORT)
    assert statuses == [1, 1]
    heard = " ".join(said(report, "rendezvous") for report in reports("".join(outputs)))
    assert "rank 0 is claimed on node" in heard


@pytest.mark.full
def test_a_master_address_that_is_loopback_or_has_no_name(nodes):
    ranks = [rank(1, MASTER_ADDR="localhost"), rank(2, MASTER_ADDR="head.invalid")]
    statuses, outputs = run(nodes, ranks, "--timeout", 1, world_size=3)
    assert statuses == [1, 1]
    assert "localhost is this machine's loopback" in outputs[0]
    assert "the name does not resolve" in outputs[1]


@pytest.mark.full
def test_a_link_that_loses_full_packets(nodes):
    for node in nodes[1:]:  # the switch stays at 1500, and is given no merged packets to pass on
        namespaces.ip(f"-n {node.namespace} link set eth0 mtu 9000 gso_max_segs 1")
    report = examine(nodes, [rank(0), rank(1), rank(2)], *SHORT)
    assert faults(report) == [("links", [1, 2])] and "check the MTU" in said(report, "links")
    assert ("interface", [0]) in faults(report, "warning")


def in_place_of(call, code):
    return f"import os, time, torch.distributed as dist\ndist.{call} = lambda *_, **__: {code}"


@pytest.mark.full
def test_a_rank_that_dies_while_the_group_forms(nodes, tmp_path):
    fault = planted(tmp_path / "fault", in_place_of("init_process_group", "os.abort()"))
    statuses, outputs = run(nodes, [rank(0), rank(1, setup="ulimit -c 0", **fault)], *SHORT)
    first, dead = reports("".join(outputs))
    assert statuses == [1, 1] and faults(first) == faults(dead) == [("collectives", [1])]
    assert "rank 1 stopped answering" in said(first, "collectives")
    assert "killed by signal 6" in said(dead, "collectives")


@pytest.mark.full
def test_a_collective_that_never_returns(nodes, tmp_path):
    fault = planted(tmp_path / "fault", in_place_of("all_to_all_single", "time.sleep(600)"))
    report = examine(nodes, [rank(0), rank(1, **fault)], *SHORT)
    assert "in all_to_all, no answer within 6 s" in said(report, "collectives")


@pytest.mark.full
def test_it_ends_everywhere_when_the_node_with_the_store_freezes(nodes, tmp_path):
    freeze = in_place_of("broadcast", "os.kill(os.getpid(), __import__('signal').SIGSTOP)")
    statuses, outputs = run(nodes, [rank(0, **planted(tmp_path / "f", freeze)), rank(1)], *SHORT)
    frozen, other = reports("".join(outputs))
    assert statuses == [1, 1] and faults(frozen) == [("collectives", [0])]
    assert f"the store at {nodes[0].address} is frozen" in said(other, "collectives")
