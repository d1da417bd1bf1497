"""Inside `salloc`: each job is a step of the allocation, one at a time."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from launcher import local
from launcher.follow import Follower
from launcher.jobs import Job
from launcher.slurm import client, script
from launcher.slurm.arrays import Shape, site_of
from results.folder import SweepFolder
from results.records import JobRecord
from workloads.spec import BadInput

_ELSEWHERE = "launcher.in_allocation=false submits new jobs instead"


@dataclass(frozen=True)
class Allocation:
    id: str
    nodes: int
    gpus_per_node: int | None

    @classmethod
    def find(cls, wanted: bool | None) -> "Allocation | None":
        """Unless told, only an interactive job counts. A batch job may be there just to submit others."""
        job = os.environ.get("SLURM_JOB_ID")
        try:
            asked = "--Format=State:|,BatchFlag:|,NumNodes:|,tres-per-node:"
            said = client.ask("squeue", "--noheader", asked, f"--jobs={job}") if job else ""
        except client.SlurmError:
            said = ""  # the variable has outlived its job
        state, batch, nodes, gres = said.splitlines()[0].split("|") if said.strip() else [""] * 4
        if job and state == "RUNNING" and (batch == "0" if wanted is None else wanted):
            counts = (gres, os.environ.get("SLURM_GPUS_ON_NODE"), os.environ.get("SLURM_GPUS_PER_NODE"))
            gpus = re.search(r"gpu(?::[\w.-]+)??[:=](\d+)\b", f"{counts[0]} gpu:{counts[1] or counts[2]}")
            return cls(job, int(nodes), int(gpus[1]) if gpus else None)
        if wanted:
            raise BadInput("launcher.in_allocation=true, but the launcher is not inside a running Slurm job")
        return None

    def check(self, jobs: list[Job], detach: bool) -> None:
        if detach:
            raise BadInput(f"a sweep in the allocation {self.id} cannot be detached; {_ELSEWHERE}")
        for job in jobs:
            if (nodes := Shape.of(job, self.gpus_per_node).nodes) > self.nodes:
                raise BadInput(
                    f"{job.n_gpus} ranks need {nodes} nodes, and the allocation {self.id} has {self.nodes}; "
                    + _ELSEWHERE
                )

    def run(self, follower: Follower, jobs: list[Job]) -> None:
        follower.console.print(f"Running in the allocation {self.id}")
        for job in jobs:
            local.run_attached(follower, [job], partial(self._step, follower.folder, job))

    def _step(
        self, folder: SweepFolder, job: Job, tasks: list[list[str]]
    ) -> tuple[JobRecord, list[str], Mapping[str, str]]:
        shape = Shape.of(job, self.gpus_per_node)
        record = folder.new_job("step", tasks, nodes=shape.nodes)
        # The shell that we run in may be a step that holds the whole allocation.
        args = [f"--jobid={self.id}", "--overlap", *(f"--{key}={n}" for key, n in shape.gpus.items())]
        file = folder.job_dir(record.name) / "step.sh"
        file.write_text(
            "\n".join([*script.commands(folder, record, site_of(job), args), ""]), encoding="utf-8"
        )
        return record, ["bash", str(file)], client.environment()
