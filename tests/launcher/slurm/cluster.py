"""A real Slurm of our own on loopback: two nodes, each with 8 CPUs and 4 dummy GPU devices.

The nodes' names, n1 and n2, do not resolve. Nothing of a Slurm that the machine may belong to is touched.
"""

import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.launcher.harness import wait_until

PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare")
ACCOUNTING_PROGRAMS = ("slurmdbd", "mariadbd", "mariadb-install-db")
VARIABLES = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SCANCEL_")
# Slurm signals as root, and some releases signal nearly every process that they can see when a step fails
# early. So each daemon sees only its own. The shell is the namespace's init, which reaps orphans.
APART = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", '"$@" & wait', "-")

COMMON = """\
AuthType=auth/munge
AuthInfo=socket={home}/munge.sock
SlurmUser=root
"""
# The settings that every private Slurm has. hosts.py uses them too.
DAEMONS = """\
StateSaveLocation={home}/state
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmdSpoolDir={home}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
KillWait=5
"""
SLURM = """\
ClusterName=private
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SelectTypeParameters={selection}
JobRequeue=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
MaxArraySize=3
MinJobAge={min_job_age}
MessageTimeout=60
ReturnToService=2
NodeName=DEFAULT CPUs=8 RealMemory=32768 Gres=gpu:{gpu_type}:4
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=gpu Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=2
PartitionName=grace Nodes=ALL GraceTime=600
"""
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={ports[3]}
AccountingStoragePass={home}/munge.sock
"""
DATABASE = """\
CommunicationParameters=NoInAddrAny
DbdHost={host}
DbdAddr=127.0.0.1
DbdPort={ports[3]}
PidFile={home}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=localhost
StorageUser=root
"""


def why_not(accounting=False):
    wanted = PROGRAMS + ACCOUNTING_PROGRAMS * accounting
    if missing := [program for program in wanted if not shutil.which(program, path=PATH)]:
        return f"a private Slurm needs {', '.join(missing)}; .ci/run names the packages"
    if os.geteuid():
        return "a private Slurm needs root"
    if subprocess.run([*APART, "true"], capture_output=True).returncode:
        return "a private Slurm needs the right to make PID namespaces"
    with suppress(OSError):  # the daemons listen at the address of the host's name
        if socket.gethostbyname(socket.gethostname()) == "127.0.0.1":
            return None
    return "a private Slurm needs the host's name to resolve to 127.0.0.1"


class Cluster:
    def __init__(self, home):
        self.home = home
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(VARIABLES)}
        self.env |= {"SLURM_CONF": str(home / "slurm.conf"), "PATH": PATH}

    def run(self, *command, check=True):
        done = subprocess.run(
            command, env=self.env, cwd=self.home, capture_output=True, text=True, timeout=120
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def states(self, job):
        """Of each of an array's jobs."""
        return self.run("squeue", "-h", "--array", "--states=all", "-o", "%T", "-j", job, check=False).split()

    def await_end(self, job):
        wait_until(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(self.states(job)), 600)
        return self.states(job)

    def clear(self):
        if jobs := self.run("squeue", "-h", "-o", "%F").split():
            self.run("scancel", *set(jobs), check=False)
        wait_until(lambda: not self.run("squeue", "-h"))

    @contextmanager
    def munge(self):
        (self.home / "munge.key").touch(0o600)
        (self.home / "munge.key").write_bytes(os.urandom(128))
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.home}/munge.{suffix}" for option, suffix in files.items()]
        with self.daemon("munged", "--foreground", "--force", *options):
            wait_until((self.home / "munge.sock").exists, 60)
            yield

    @contextmanager
    def daemon(self, *command, enter=(), **env):
        with (self.home / f"{command[0]}.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [*enter, *APART, *command], env=self.env | env, start_new_session=True, **streams
            )
        try:
            yield
        finally:
            for init in psutil.Process(process.pid).children():
                init.kill()  # and with it, all of its namespace
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()


@contextmanager
def start(accounting=False, min_job_age=3600, selection="CR_CPU", gpu_type="toy", more="", job_submit=None):
    """`min_job_age` is how many seconds Slurm remembers a job that has ended.

    `more` is added to slurm.conf, and `job_submit` is the text of a site's Lua filter.
    """
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short, for sockets
        cluster, ports = Cluster(home), _free_ports(4)
        fields = {"home": home, "ports": ports, "min_job_age": min_job_age}
        fields |= {"selection": selection, "gpu_type": gpu_type}
        if job_submit:
            (home / "job_submit.lua").write_text(job_submit)
            more += "JobSubmitPlugins=lua\n"
        fields["host"] = socket.gethostname().partition(".")[0]
        for name, text in (
            ("slurm.conf", COMMON + DAEMONS + SLURM + ACCOUNTING * accounting + more),
            ("slurmdbd.conf", COMMON + DATABASE),
            ("gres.conf", "Name=gpu Type={gpu_type} File={home}/gpu[0-3]\n"),
        ):
            (home / name).touch(0o600)
            (home / name).write_text(text.format(**fields))
        for number in range(4):
            os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o600, Path(os.devnull).stat().st_rdev)

        stack.enter_context(cluster.munge())
        if accounting:
            database = ("--no-defaults", f"--datadir={home}/db", "--user=root", "--innodb-log-file-size=8M")
            cluster.run("mariadb-install-db", *database, "--skip-test-db")
            socket_only = ("--skip-networking", f"--socket={home}/db.sock")
            stack.enter_context(cluster.daemon("mariadbd", *database, *socket_only))
            wait_until((home / "db.sock").exists, 120)
            stack.enter_context(cluster.daemon("slurmdbd", "-D", MYSQL_UNIX_PORT=f"{home}/db.sock"))
            wait_until(lambda: _listening(ports[3]), 120)
        stack.enter_context(cluster.daemon("slurmctld", "-D", "-c"))
        wait_until(lambda: _listening(ports[0]), 120)
        for node in ("n1", "n2"):
            stack.enter_context(cluster.daemon("slurmd", "-D", "-N", node))
        wait_until(lambda: cluster.run("sinfo", "-hN", "-p", "gpu", "-o", "%T").split() == ["idle"] * 2, 120)
        stack.callback(cluster.clear)
        yield cluster


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in sockets]


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
