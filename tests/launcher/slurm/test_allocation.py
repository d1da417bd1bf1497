"""Steps in the allocations that salloc really grants."""

import re
from collections import Counter
from functools import cache

import pytest

from launcher.cli import main
from launcher.planning import jobs
from launcher.slurm import allocation, client
from launcher.slurm.allocation import Allocation
from tests.launcher.harness import wait_until
from tests.support import plan
from workloads.spec import BadInput


@cache
def job(overrides):
    points = plan(
        "launcher=slurm", "baseline=false", "parallel=data", "workload=probe", *overrides.split()
    ).points
    return jobs.group(points, isolate=False)[0]


@pytest.fixture
def salloc(strict_cluster, reach, monkeypatch):
    def allocate(options):
        name = f"--job-name=shell{len(strict_cluster.run('squeue', '-h', '-t', 'all'))}"
        strict_cluster.run("salloc", "--no-shell", name, *options.split())
        monkeypatch.setenv(
            "SLURM_JOB_ID", strict_cluster.run("squeue", "-h", "-o", "%i", f"--name={name[11:]}")
        )
        return Allocation.find(None)

    reach(strict_cluster)
    return allocate


def gpus_seen(found, overrides):
    """How many GPUs each node of the job's step really gets."""
    step = found.place(job(overrides))
    shape = (f"--nodes={step.nodes}", f"--ntasks={step.nodes}", "--ntasks-per-node=1")
    echo = ("sh", "-c", "echo gpus $CUDA_VISIBLE_DEVICES")
    said = client.ask("srun", f"--jobid={found.id}", "--overlap", *shape, *step.srun_args, *echo)
    return [len(re.findall(r"\d+", line)) for line in said.splitlines()]


@pytest.mark.parametrize("options", ["-N2 --gpus=8", "-N2 --gres=gpu:3090:4", "-N2 --exclusive"])
def test_eight_gpus_are_two_nodes_of_four_however_they_were_asked_for(salloc, options):
    found = salloc(options)
    assert gpus_seen(found, "degree=8") == [4, 4]
    assert gpus_seen(found, "degree=6 launcher.gpus_per_node=8 launcher.gpu_type=3090") == [3, 3]
    assert gpus_seen(found, "degree=4 launcher.gpu_request=none") == [4]
    assert len(gpus_seen(found, "degree=2 device=cpu")) == 1
    with pytest.raises(BadInput, match=r"12 ranks need 3 nodes of 4 GPUs, and the allocation \d+ has 2;"):
        found.check([job("degree=12")], detach=False)
    with pytest.raises(BadInput, match=r"has no GPU of launcher\.gpu_type=h100"):
        found.check([job("launcher.gpu_type=h100")], detach=False)


@pytest.mark.parametrize(("busy", "counts", "four_ranks"), [("n2", [4, 2], [4]), ("n1", [2, 4], [2, 2])])
def test_an_uneven_allocation(salloc, busy, counts, four_ranks):
    salloc(f"--nodelist={busy} --gres=gpu:2")
    found = salloc("-N2 --gpus=6")
    assert [node.count(None) for node in found.nodes] == counts
    assert gpus_seen(found, "degree=4") == four_ranks
    assert gpus_seen(found, "degree=2") == [2]
    assert gpus_seen(found, "degree=4 launcher.gpus_per_node=2") == [2, 2]
    with pytest.raises(
        BadInput, match=r"6 ranks need 3 nodes of 2 GPUs.* has 2 \(with \d, \d GPUs; --gpus-per-node"
    ):
        found.check([job("degree=6")], detach=False)


def test_an_allocation_with_too_little_memory_is_warned_of(salloc):
    flux = jobs.group(plan("launcher=slurm", "model=flux").points, isolate=False)
    (note,) = salloc("--gres=gpu:1 --mem=1G").check(flux, detach=False)
    assert "has 1 GiB; salloc --mem asks for more" in note
    assert salloc("--gres=gpu:1 --mem=20G").check(flux, detach=False) == []


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("gpu:4(IDX:0-3)", {"": 4}),
        ("gpu:3090(CNT:4)", {"3090": 4}),
        ("nvme(CNT:100),gpu:a100:2(IDX:0,2),gpu:1g.5gb:1(IDX:4)", {"a100": 2, "1g.5gb": 1}),
        ("shard:gpu:2(0/4,2/4)", {}),
    ],
)
def test_gres_that_the_private_slurm_lacks(gres, expected):
    (node,) = allocation._nodes(f"JobId=1\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES={gres}\n")
    assert node.gpus == Counter(expected)


def test_a_shell_whose_step_cannot_be_overlapped_is_refused(
    salloc, strict_cluster, monkeypatch, tmp_path, capsys
):
    """The job and its steps are real, but not the release that Slurm reports."""
    found, one = salloc("--gres=gpu:1 --mem=20G"), [job("degree=1")]
    strict_cluster.run("sh", "-c", f"srun --jobid={found.id} sleep 60 </dev/null >/dev/null 2>&1 &")
    wait_until(lambda: strict_cluster.run("squeue", "-h", "--steps"), 60)
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert found.check(one, detach=False) == []

    monkeypatch.setitem(client.config(), "SLURM_VERSION", "21.08.8-2")
    with pytest.raises(BadInput, match="holds the allocation's memory"):
        found.check(one, detach=False)
    monkeypatch.setenv("SLURM_STEP_GPUS", "0")
    assert main(["launcher=slurm", f"out={tmp_path}/sweep"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "holds the allocation's GPUs" in line and "salloc in place of srun --pty" in line

    monkeypatch.setenv("SLURM_STEP_ID", "4294967290")  # salloc's shell, under use_interactive_step
    assert found.check(one, detach=False) == []
