"""A workload that goes wrong on one rank, in the way asked, while the others wait for it in a collective."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from workloads.base import Workload


def runner():
    """The id of the runner, which leads this rank's session. To `kill`, 0 and -1 would mean far more."""
    leader = os.getsid(0)
    if leader <= 1 or "_run" not in psutil.Process(leader).cmdline():
        raise RuntimeError(f"process {leader} leads this session, and is no runner")
    return leader


class Faulty(Workload):
    def run(self):
        self.asked = self.config["workload"]
        self.group, fault = self.rank.mesh.ulysses, self.asked["fault"]
        self.groups = len(dist.distributed_c10d._world.pg_map)
        self.culprit = self.asked["rank"] % self.rank.world_size
        if fault in ("deaf", "chain", "slow"):
            getattr(self, f"all_{fault}")()
        elif self.rank.index == self.culprit:
            getattr(self, fault)()
        self.total = self.group.all_reduce(torch.ones(1, device=self.rank.device))
        self.rank.mesh.ring.all_reduce(self.total)
        self.total.item()  # on a GPU, this is where the others wait

    def outputs(self):
        size = self.asked["amount"] if self.asked["fault"] == "large" else 1
        return {"output": (self.total / self.rank.world_size).expand(size)}

    def columns(self, latencies):
        seen = ("SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
        columns = {name: os.environ.get(name) for name in (*seen, "CUDA_VISIBLE_DEVICES", "SEEN")}
        return columns | {
            "pid": os.getpid(),
            "ranks": int(self.total),
            "groups": self.groups,
            "file": __file__,
        }

    def none(self):
        pass

    large = none

    def impatient(self):
        """Groups that are made from now on with no timeout of their own give up after a second."""
        dist.distributed_c10d.default_pg_timeout = timedelta(seconds=1)

    def nccl_error(self):
        raise dist.DistBackendError("NCCL error in: NCCLUtils.cpp:77\nCuda failure 2 'out of memory'")

    def error(self):
        raise ValueError("the real cause")

    def error_at_gate(self):
        if not Path(self.asked["notes"], "open").exists():
            self.error()

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def segfault(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def exit(self):
        os._exit(0)

    def allocate(self):
        torch.ones(self.asked["amount"], dtype=torch.uint8, device=self.rank.device)

    def fill_gpu(self):
        hoard = []
        while True:
            hoard.append(torch.empty(2**30, dtype=torch.uint8, device=self.rank.device))

    def flood(self):
        with (self.rank.directory / "flood").open("wb", buffering=0) as file:
            for _ in range(1000):
                file.write(bytes(2**12))

    def sleep(self):
        time.sleep(self.asked["amount"])

    def hang(self):
        time.sleep(3600)

    def freeze(self):
        """A deadlock in C code, with the interpreter lock held."""
        mutex = ctypes.create_string_buffer(128)
        ctypes.PyDLL(None).pthread_mutex_init(mutex, None)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)

    def stop(self):
        self.freeze_for_a_while(os.getpid())

    def suspend_once(self):
        """The runner too, as when Slurm suspends the job."""
        if not Path(self.asked["notes"], "suspend_once.pids").exists():
            self.note(os.getpid())
            self.freeze_for_a_while(-runner())

    def freeze_for_a_while(self, target):
        shell = f"kill -s STOP -- {target}; sleep {self.asked['amount']}; kill -s CONT -- {target}"
        subprocess.run(["sh", "-c", shell], start_new_session=True, check=True)

    def kill_runner(self):
        os.kill(runner(), signal.SIGKILL)
        self.hang()

    def orphan(self):
        self.start_child()
        self.kill()

    def gate(self):
        self.start_child()
        while not Path(self.asked["notes"], "open").exists():
            time.sleep(0.1)

    def all_deaf(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self.note(os.getpid())
        dist.barrier(self.rank.control)
        self.error() if self.rank.index == self.culprit else self.hang()

    def all_chain(self):
        """Each rank waits for the next, as the stages of a pipeline do."""
        if self.rank.index == self.culprit:
            self.hang()
        source = (self.rank.index + 1) % self.rank.world_size
        self.group.receive(torch.ones(1, device=self.rank.device), source).wait()

    def all_slow(self):
        while True:
            time.sleep(0.02 * (self.rank.index == self.culprit))
            self.group.all_reduce(torch.ones(1, device=self.rank.device))

    def start_child(self):
        """As hard to end as a user's script can be: in a session of its own, and deaf to SIGTERM."""
        previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True
        )
        signal.signal(signal.SIGTERM, previous)
        self.note(os.getpid(), child.pid)

    def note(self, *pids):
        namespace = Path("/proc/self/ns/pid").readlink()
        with Path(self.asked["notes"], f"{self.asked['fault']}.pids").open("a") as file:
            file.write("".join(f"{pid} {namespace}\n" for pid in pids))
