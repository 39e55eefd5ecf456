"""A real Slurm in network namespaces, with its own config, key and sockets. This needs root.

Each node has its own host name, device files for GPUs, and Debian's /etc/hosts, in which its own
name is a loopback address. The nodes share this machine's disk.
"""

import os
import re
import secrets
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests import namespaces, processes
from tests.outside import tool

NODES, GPUS = ("node1", "node2", "node3", "node4"), 2
_AS_HOST = """
hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"
"""
_CONFIG = """
ClusterName=tests
SlurmctldHost=login(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={spool}/%n
SlurmctldPidFile={folder}/login.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=8
NodeName={names} NodeAddr={addresses} CPUs=32 RealMemory=1000 Gres=gpu:{gpus}
PartitionName=main Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=abrupt Nodes=ALL PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@dataclass
class Slurm:
    folder: Path
    hosts: dict[str, namespaces.Node]
    cleanup: ExitStack

    @property
    def env(self):
        env = {name: value for name, value in processes.ENV.items() if "SLURM" not in name}
        return {**env, "SLURM_CONF": str(self.folder / "slurm.conf"), "OMP_NUM_THREADS": "1"}

    def on(self, name, program, *arguments):
        host = self.hosts[name]
        identity = (name, self.folder / f"hosts-{name}")
        inside = ("unshare", "--uts", "--mount", "sh", "-c", _AS_HOST, "-", *identity)
        return host.command(*inside, tool(program), *arguments)

    def daemon(self, name, *command):
        log = self.cleanup.enter_context((self.folder / f"{name}.log").open("a"))
        started = processes.started(*self.on(name, *command), env=self.env, stdout=log)
        return self.cleanup.enter_context(started)

    def boot(self, name):
        self.daemon(name, "slurmd", "-D", "-c", "-b", "-N", name)

    def call(self, *command, cwd=None):
        """Run one of Slurm's commands on the login node."""
        done = subprocess.run(
            self.on("login", *command),
            env=self.env,
            cwd=cwd or self.folder,
            capture_output=True,
            encoding="utf-8",
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    @property
    def version(self):
        return self.call("sinfo", "--version").split()[-1]

    def submit(self, script, *options):
        """As the page does it: from the script's folder."""
        number = self.call("sbatch", "--parsable", *options, script.name, cwd=script.parent)
        return Job(self, number, script.parent)

    def preempt(self):
        """Queue a short job that needs a whole node, and outranks the others."""
        options = ("--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null")
        self.call("sbatch", *options, "--wrap=true")

    def wait(self, condition, seconds, context=str):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                log = (self.folder / "login.log").read_text()
                raise AssertionError(f"timed out\n{log[-3000:]}\n{context()}")
            time.sleep(0.1)

    @contextmanager
    def paused(self, name):
        """Stop a node's ranks, so that the job cannot finish while Slurm gets round to it."""
        pids = namespaces.ip(f"netns pids {self.hosts[name].namespace}").split()
        everyone = psutil.process_iter(["environ"])
        ranks = [p for p in everyone if str(p.pid) in pids and "RANK" in (p.info["environ"] or {})]
        assert ranks
        for rank in ranks:
            rank.suspend()
        yield
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.resume()


@dataclass(frozen=True)
class Job:
    slurm: Slurm
    number: str
    folder: Path

    def __getitem__(self, field):
        text = self.slurm.call("scontrol", "show", "job", self.number)
        return re.search(rf"\b{field}=(\S*)", text)[1]

    @property
    def log(self):
        return "".join(path.read_text() for path in self.folder.glob(f"*-{self.number}.out"))

    @property
    def ended(self):
        return self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")

    def wait_until(self, condition):
        """The job must not end first."""
        asked = time.monotonic()

        def met():
            nonlocal asked
            if time.monotonic() > asked + 2:
                asked = time.monotonic()
                assert not self.ended or condition(), self.log
            return condition()

        self.slurm.wait(met, 180, lambda: self.log)

    def result(self):
        """Its final state, and how often it was started again."""
        self.slurm.wait(lambda: time.sleep(0.5) or self.ended, 240, lambda: self.log)
        return self["JobState"], int(self["Restarts"])


@contextmanager
def cluster(folder, nodes=NODES, **settings):
    """A ready :class:`Slurm`. ``settings`` go into slurm.conf."""
    hosts = ("login", *nodes)
    folder = folder / "slurm"
    folder.mkdir()
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    for gpu in range(GPUS):
        os.mknod(folder / f"gpu{gpu}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(secrets.token_bytes(128))
    for name in ("state", "disks"):
        (folder / name).mkdir()

    with ExitStack() as cleanup:
        # Each job step has a socket there, and pytest's folders are too long for a socket's path.
        spool = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="spool-", dir="/tmp"))
        for node in nodes:
            Path(spool, node).mkdir()
        made = cleanup.enter_context(namespaces.nodes(folder / "disks", len(hosts)))
        slurm = Slurm(folder, dict(zip(hosts, made, strict=True)), cleanup)
        names, addresses = ",".join(nodes), ",".join(node.address for node in made[1:])
        config = _CONFIG.format(
            folder=folder, spool=spool, gpus=GPUS, names=names, addresses=addresses
        )
        extra = "".join(f"{key}={value}\n" for key, value in settings.items())
        (folder / "slurm.conf").write_text(extra + config)
        for name in hosts:
            others = [f"{h.address} {other}" for other, h in slurm.hosts.items() if other != name]
            lines = ["127.0.0.1 localhost", f"127.0.1.1 {name}", *others, ""]
            (folder / f"hosts-{name}").write_text("\n".join(lines))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        # --force: the socket's folder is private, which is right here, where all is root.
        slurm.daemon("login", "munged", "--foreground", "--force", f"--socket={socket}", *files)
        slurm.wait(socket.exists, 20)
        slurm.daemon("login", "slurmctld", "-D", "-c")
        slurm.wait(lambda: "Running as primary" in (folder / "login.log").read_text(), 20)
        for name in nodes:
            slurm.boot(name)
        ready = f"{len(nodes)} idle"
        slurm.wait(lambda: slurm.call("sinfo", "-h", "-p", "main", "-o", "%D %t") == ready, 60)
        yield slurm
