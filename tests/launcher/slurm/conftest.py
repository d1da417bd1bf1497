import os

import pytest

from launcher.slurm import client
from tests.launcher.slurm import cluster as private

MEMORY = """\
DefMemPerCPU=2048
PartitionName=roomy Nodes=ALL DefMemPerCPU=4096
PartitionName=per_gpu Nodes=ALL DefMemPerGPU=8000
PartitionName=per_node Nodes=ALL DefMemPerNode=6000
PartitionName=node_cap Nodes=ALL MaxMemPerNode=6144
PartitionName=cpu_cap Nodes=ALL DefMemPerCPU=512 MaxMemPerCPU=512
PartitionName=forbids Nodes=ALL
"""
FORBIDS_MEMORY = """\
function slurm_job_submit(job, partitions, user)
  if job.partition == "forbids" and job.min_mem_per_node then
    slurm.log_user("memory goes with CPUs here")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end
function slurm_job_modify(job, record, partitions, user) return slurm.SUCCESS end
"""


@pytest.fixture(scope="session")
def start_cluster():
    def start(accounting=False, **options):
        if reason := private.why_not(accounting):
            (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(reason)
        return private.start(accounting, **options)

    return start


@pytest.fixture(scope="module")
def cluster(start_cluster):
    """Without accounting."""
    with start_cluster() as running:
        yield running


@pytest.fixture
def slurm(cluster):
    """The cluster, with its queue emptied after the test."""
    yield cluster
    cluster.clear()


@pytest.fixture(scope="module")
def strict_cluster(start_cluster):
    """It schedules memory, with a rule in each partition, and its GPUs' type is a number."""
    site = {"selection": "CR_CPU_Memory", "gpu_type": "3090", "more": MEMORY, "job_submit": FORBIDS_MEMORY}
    with start_cluster(**site) as running:
        yield running


@pytest.fixture
def reach(monkeypatch):
    """Points this process at a cluster for the length of the test, and then empties that one's queue."""
    reached = []

    def point_at(cluster):
        for name in os.environ.keys() - cluster.env.keys():
            if name.startswith(private.VARIABLES):
                monkeypatch.delenv(name)
        for name in ("SLURM_CONF", "PATH"):
            monkeypatch.setenv(name, cluster.env[name])
        client.config.cache_clear()
        reached.append(cluster)
        return cluster

    yield point_at
    client.config.cache_clear()
    for cluster in reached:
        if cluster.home.exists():
            cluster.clear()
