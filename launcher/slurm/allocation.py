"""This module runs a sweep inside `salloc`, where its jobs become steps of the allocation, one at a time."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from launcher.backends import local
from launcher.monitor.progress import Monitor
from launcher.planning.jobs import Job
from launcher.slurm import client, memory, script
from launcher.slurm.arrays import gpu_option, site_of
from launcher.slurm.submitit_internals import hostnames
from parallel.layout import ranks_per_node
from results.store.folder import SweepFolder
from results.store.origin import git_commit
from results.store.records import JobKind, JobRecord
from results.units import counted
from workloads.spec import BadInput

_ELSEWHERE = "launcher.in_allocation=false submits new jobs instead"
_GPUS = re.compile(r"(?:^|,)gpu(?::([^:(,]+))?(?::(\d+)\(IDX|\(CNT:(\d+))")
_SHARES_GPUS = (22, 5)  # from this release, --overlap shares GPUs and memory as well as CPUs
_SPECIAL_STEPS = 0xFFFFFFF0  # ids from here on, such as that of salloc's own shell, hold no resources


@dataclass(frozen=True)
class Node:
    """A Node describes the GPUs and memory that the allocation holds on one node."""

    name: str
    gpus: Counter[str]  # by type, which is empty where Slurm names none
    memory_mib: int  # 0 where Slurm does not schedule memory

    def count(self, gpu_type: str | None) -> int:
        """Return how many of the node's GPUs can serve a request for this type."""
        return sum(n for kind, n in self.gpus.items() if not (gpu_type and kind) or kind == gpu_type)


@dataclass(frozen=True)
class Step:
    """A Step says on how many nodes a job runs, and which options of srun get its GPUs."""

    nodes: int
    srun_args: list[str]


@dataclass(frozen=True)
class Allocation:
    """An Allocation is the running Slurm job that the launcher was started in."""

    id: str
    nodes: list[Node]
    asked_per_node: bool  # if GPUs were requested per node, a step that names none inherits them

    @classmethod
    def find(cls, wanted: bool | None) -> "Allocation | None":
        """Return the enclosing allocation if jobs should run in it. `wanted` is `launcher.in_allocation`.

        By default only an interactive job counts, because a batch job may exist just to submit others.
        """
        job = os.environ.get("SLURM_JOB_ID", "")
        try:
            listed = client.ask("scontrol", "--details", "show", "job", job) if job else ""
        except client.SlurmError:
            listed = ""  # the variable has outlived its job
        # The id of one job of an array also names the others.
        records = re.split(r"^(?=JobId=)", listed, flags=re.M)
        details = next((record for record in records if record.startswith(f"JobId={job} ")), "")
        facts = client.fields(details)
        should_use = facts.get("BatchFlag") == "0" if wanted is None else wanted
        if facts.get("JobState") == "RUNNING" and should_use:
            nodes = _nodes(details) or [Node(name, Counter(), 0) for name in hostnames(facts["NodeList"])]
            return cls(job, nodes, "gpu" in facts.get("TresPerNode", ""))
        if wanted:
            raise BadInput("launcher.in_allocation=true, but the launcher is not inside a running Slurm job")
        return None

    def check(self, jobs: list[Job], detach: bool) -> list[str]:
        """Raise `BadInput` if the jobs cannot run here, and return warnings if they may run out of memory."""
        if detach:
            raise BadInput(f"a sweep in the allocation {self.id} cannot be detached; {_ELSEWHERE}")
        if held := self._held_by_our_shell():
            raise BadInput(
                f"this shell is a step that holds the allocation's {held}, which Slurm before 22.05 cannot "
                f"share with another step; get a shell from salloc in place of srun --pty, or {_ELSEWHERE}"
            )
        need = max(memory.need_mib(job, job.n_gpus // self.place(job).nodes) for job in jobs)
        have = min(node.memory_mib for node in self.nodes)
        if 0 < have < need:
            shortage = memory.shortage(need, f"the allocation {self.id} has", have)
            return [f"{shortage}; salloc --mem asks for more"]
        return []

    def place(self, job: Job) -> Step:
        """Return the step for a job, on the fewest nodes that can take equal shares of its ranks."""
        site, total = site_of(job), job.n_gpus
        on_gpus = job.config.device != "cpu"
        asks = on_gpus and site.gpu_request != "none"
        gpu_type = site.gpu_type if asks else None
        counts = [node.count(gpu_type) for node in self.nodes if node.count(gpu_type)]
        kinds = {kind for node in self.nodes for kind in node.gpus}
        if kinds and not counts:
            raise BadInput(
                f"the allocation {self.id} has no GPU of launcher.gpu_type={gpu_type}; {_ELSEWHERE}"
            )

        # Slurm 22.05 gives a step no more GPUs a node than the poorest node has, except on the first alone.
        first, least = (counts[0], min(counts)) if counts else (total, total)
        limit = site.gpus_per_node or max(counts, default=total)
        if asks or (on_gpus and not site.gpus_per_node):
            limit = min(limit, first if total <= min(limit, first) else least)
        ranks = ranks_per_node(total, limit)
        nodes = total // ranks
        usable = len(counts) if asks and counts else len(self.nodes)
        if nodes > usable:
            uneven = f" (with {', '.join(map(str, counts))} GPUs; --gpus-per-node makes them even)"
            raise BadInput(
                f"{total} ranks need {nodes} nodes of {counted(ranks, 'GPU' if on_gpus else 'rank')}, and "
                f"the allocation {self.id} has {usable}{uneven if len(set(counts)) > 1 else ''}; {_ELSEWHERE}"
            )

        if not asks and (self.asked_per_node or not counts):
            return Step(nodes, [])
        if not on_gpus:
            return Step(nodes, ["--gres=none"])
        gpus = min(ranks, first if nodes == 1 else least)
        way = site.gpu_request if asks else "gres"
        if gpus > least:
            way = "gpus"
        # A step may name a type only if its job did, and need not where there is just one.
        option = gpu_option(way, None if len(kinds) == 1 else gpu_type, gpus)
        return Step(nodes, [f"--{name}={value}" for name, value in option.items()])

    def run(self, monitor: Monitor, jobs: list[Job]) -> None:
        monitor.listener.say(f"Running in the allocation {self.id}")
        for job in jobs:
            local.run_attached(monitor, [job], partial(self._start, monitor.folder, job))

    def _start(
        self, folder: SweepFolder, job: Job, tasks: list[list[str]]
    ) -> tuple[JobRecord, list[str], Mapping[str, str]]:
        step = self.place(job)
        record = folder.new_job(
            JobKind.STEP, tasks, nodes=step.nodes, commit=git_commit(folder.plan.directory)
        )
        # The shell that we run in may be a step that holds the whole allocation.
        args = [f"--jobid={self.id}", "--overlap", *step.srun_args]
        *setup, srun = script.commands(folder, record, site_of(job), args)
        file = folder.job_dir(record.name) / "step.sh"
        file.write_text("\n".join([*setup, f"exec {srun}", ""]), encoding="utf-8")
        return record, ["bash", str(file)], client.environment()

    def _held_by_our_shell(self) -> str | None:
        """Return any resource that the launcher's step holds, and that new steps would wait for."""
        step = os.environ.get("SLURM_STEP_ID", "")
        if not step.isdecimal() or int(step) >= _SPECIAL_STEPS or client.version() >= _SHARES_GPUS:
            return None
        if os.environ.get("SLURM_STEP_GPUS"):
            return "GPUs"
        held = client.fields(client.ask("scontrol", "show", "step", f"{self.id}.{step}")).get("TRES", "")
        scheduled = any(node.memory_mib for node in self.nodes)
        return "memory" if scheduled and re.search(r"\bmem=[1-9]", held) else None


def _nodes(details: str) -> list[Node]:
    """Parse the nodes from lines such as `Nodes=n[1-2] CPU_IDs=0-7 Mem=4000 GRES=gpu:3090:4(IDX:0-3)`.

    These lines of `scontrol show job` say what was granted, whichever option of salloc asked for it.
    """
    nodes = []
    for line in re.findall(r"^ +Nodes=\S+ CPU_IDs=.*", details, re.M):
        facts, gpus = client.fields(line), Counter[str]()
        for kind, devices, count in _GPUS.findall(facts.get("GRES", "")):
            gpus[kind] += int(devices or count)
        nodes += [Node(name, +gpus, int(facts["Mem"])) for name in hostnames(facts["Nodes"])]
    return nodes
