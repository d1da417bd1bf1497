"""The GPUs that a batch job's runners get from a real Slurm. A shell script stands in for Python."""

import pytest

from launcher.cli import main
from results.store.folder import SweepFolder
from tests.support import long

WHOLE_NODES_ONLY = """\
function slurm_job_submit(job, partitions, user)
  local asked = (job.tres_per_node or "") .. (job.tres_per_task or "")
  if job.partition == "other" and not string.match(asked, "4$") then
    slurm.log_user("ask for all 4 GPUs of a node")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, user) return slurm.SUCCESS end
"""


@pytest.fixture(scope="module")
def cluster(start_cluster):
    more = "PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE\n"
    with start_cluster(more=more, job_submit=WHOLE_NODES_ONLY) as running:
        yield running


@pytest.fixture
def submit(cluster, reach, tmp_path):
    """Returns the exit status, and how many GPUs each runner of the sweep saw."""
    reach(cluster)
    (tmp_path / "python").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" | tr , " " | wc -w\n')
    (tmp_path / "python").chmod(0o755)

    def run(*overrides):
        keys = "launcher.detach=true", f"launcher.python={tmp_path}/python", "launcher.gpus_per_node=4"
        if status := main(["-m", "launcher=slurm", *keys, *overrides, f"out={tmp_path}/sweep"]):
            return status, []
        for job in SweepFolder(tmp_path / "sweep").jobs():
            cluster.await_end(job.slurm_id)
        logs = tmp_path.glob("sweep/jobs/*/task*.log")
        return status, sorted(
            int(line) for log in logs for line in log.read_text().splitlines() if line.isdigit()
        )

    return run


@pytest.mark.parametrize(
    ("key", "seen"),
    [
        ("launcher.exclusive=true", [1, 4, 4]),
        long("launcher.partition=whole", [1, 4, 4]),
        long("seed=0", [0, 0, 0]),
    ],
)
def test_ranks_get_the_gpus_that_come_with_whole_nodes(submit, key, seen):
    assert submit("launcher.gpu_request=none", key, "degree=8") == (0, seen)


@pytest.mark.parametrize("way", ["gres", "gpus_per_node", "gpus_per_task"])
def test_a_site_that_demands_whole_nodes(submit, capsys, way):
    site = "launcher.partition=other", f"launcher.gpu_request={way}"
    assert submit(*site) == (2, []) and "ask for all 4 GPUs" in capsys.readouterr().err
    assert submit(*site, "launcher.whole_nodes=true", "degree=2") == (0, [1, 2])
