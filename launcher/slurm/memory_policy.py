"""This module reads from Slurm how much memory a job gets by default, and how much it may ask for."""

import getpass
import os
import re
from dataclasses import dataclass
from functools import cached_property

from launcher.planning.jobs import Job
from launcher.slurm import client
from launcher.slurm.arrays import Shape, site_of
from launcher.slurm.keys import SlurmSchema, mebibytes

Fields = dict[str, str]


@dataclass(frozen=True)
class Offer:
    """An Offer holds the MiB that a job gets on each node. The default is a range, as nodes differ."""

    least_default: int
    most_default: int
    limit: int
    scheduled: bool  # whether Slurm counts memory as a resource


class Policy:
    """A Policy asks Slurm for the site's partitions, nodes and QOS, each once and only when needed."""

    def offer(self, job: Job) -> Offer | None:
        """Return the memory that the site gives this job, by default and at most.

        Return None if the site sets no default, and so gives a job all of a node's memory.
        """
        named = str(site_of(job).partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
        offers = []
        for partition in self._partitions:
            chosen = partition["PartitionName"] in named or (named == [""] and partition["Default"] == "YES")
            offer = self._offer_in(partition, job) if chosen else None
            if offer:
                offers.append(offer)
        if not offers:
            return None
        return Offer(
            min(offer.least_default for offer in offers),
            max(offer.most_default for offer in offers),
            min(offer.limit for offer in offers),
            all(offer.scheduled for offer in offers),
        )

    def _offer_in(self, partition: Fields, job: Job) -> Offer | None:
        config, site, shape = client.config(), site_of(job), Shape.of(job)
        on_gpus = job.config.device != "cpu"
        per_gpu = (_per_gpu(partition) or _per_gpu(config)) if on_gpus else 0
        per_cpu, per_node = _setting("Def", partition, config)
        if not (per_gpu or per_cpu or per_node):
            return None
        name = partition["PartitionName"]
        nodes = [node for node in self._nodes if name in node.get("Partitions", "").split(",")]
        if on_gpus and any(map(_gpus, nodes)):
            nodes = [node for node in nodes if _gpus(node)]
        if not nodes:
            return None

        whole = site.exclusive is True or partition.get("OverSubscribe") == "EXCLUSIVE"
        whole = whole or partition.get("Exclusive") in ("NODE", "TOPO")  # the same, from Slurm 26.05
        whole = whole or config.get("SelectType") == "select/linear"
        most_per_cpu, most_per_node = _setting("Max", partition, config)
        least, most, limits = [], [], []
        for node in nodes:
            cpus, threads = int(node.get("CPUEfctv") or node["CPUTot"]), int(node.get("ThreadsPerCore", 1))
            if partition.get("MaxCPUsPerNode", "").isdecimal():
                cpus = min(cpus, int(partition["MaxCPUsPerNode"]))
            room = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
            # Past MaxMemPerCPU, Slurm adds CPUs while the node has them.
            limits.append(min(room, most_per_node or room, most_per_cpu * cpus or room))
            # Slurm may round a job's CPUs up to whole cores.
            few, many = (cpus, cpus) if whole else (shape.cpus_per_node, shape.cpus_per_node * threads)
            gpus = _gpus(node) if whole else shape.gpus_per_node
            least.append(per_gpu * gpus or per_node or per_cpu * few)
            most.append(min(limits[-1], per_gpu * gpus or per_node or per_cpu * many))
        limit = sorted(limits)[-min(shape.nodes, len(limits))]  # enough nodes must have that much
        limit = min([limit, *self._qos_limits(partition, site, shape.nodes)])

        selection = partition.get("SelectTypeParameters", "NONE")
        selection = config.get("SelectTypeParameters", "") if selection == "NONE" else selection
        return Offer(min(least), max(most), limit, "MEMORY" in selection.upper())

    def _qos_limits(self, partition: Fields, site: SlurmSchema, nodes: int) -> list[int]:
        """Return the limits on a node's memory that the job's QOS and the user's associations set.

        Slurm accepts a job that exceeds one of them, and then keeps it pending for ever.
        """
        if not re.search("limits|safe|all", client.config().get("AccountingStorageEnforce", "")):
            return []
        account = site.account or os.environ.get("SBATCH_ACCOUNT")
        ours = [row for row in self._associations if account in (None, row[0])]
        asked = site.qos or os.environ.get("SBATCH_QOS")
        names = {partition.get("QoS"), *([asked] if asked else (row[1] or "normal" for row in ours))}
        rows = [row[2:] for row in ours] + [row[1:] for row in self._qos if row[0] in names]
        limits = []
        for per_node, *per_job in rows:
            limits += [_memory_in(per_node), *(_memory_in(tres) // nodes for tres in per_job)]
        return [limit for limit in limits if limit]

    @cached_property
    def _partitions(self) -> list[Fields]:
        return _show("partition")

    @cached_property
    def _nodes(self) -> list[Fields]:
        return _show("node")

    @cached_property
    def _qos(self) -> list[list[str]]:
        return _accounting(
            "qos", "format=Name,MaxTRESPerNode,MaxTRES,MaxTRESPerUser,MaxTRESPerAccount,GrpTRES"
        )

    @cached_property
    def _associations(self) -> list[list[str]]:
        whose = f"user={getpass.getuser()}", f"cluster={client.config()['ClusterName']}"
        return _accounting("associations", *whose, "format=Account,DefaultQOS,MaxTRESPerNode,MaxTRES,GrpTRES")


def _show(kind: str) -> list[Fields]:
    lines = client.ask("scontrol", "--all", "--oneliner", "show", kind).splitlines()
    return [client.fields(line) for line in lines if line.startswith(f"{kind.title()}Name=")]


def _accounting(*query: str) -> list[list[str]]:
    try:
        listed = client.ask("sacctmgr", "--noheader", "--parsable2", "show", *query)
    except client.SlurmError:  # a site may keep it from its users
        return []
    return [line.split("|") for line in listed.splitlines()]


def _setting(kind: str, partition: Fields, config: Fields) -> tuple[int, int]:
    """Return DefMem or MaxMem, per CPU and per node. A partition's setting replaces both of the cluster's."""
    for source in (partition, config):
        per_cpu, per_node = (mebibytes(source.get(f"{kind}MemPer{unit}", "")) for unit in ("CPU", "Node"))
        if per_cpu or per_node:
            return per_cpu, per_node
    return 0, 0


def _gpus(node: Fields) -> int:
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?=[(,]|$)", node.get("Gres", ""))))


def _per_gpu(source: Fields) -> int:
    found = re.search(r"DefMemPerGPU=(\d+)", source.get("JobDefaults", ""))
    return int(found[1]) if found else mebibytes(source.get("DefMemPerGPU", ""))


def _memory_in(tres: str) -> int:
    found = re.search(r"(?:^|,)mem=([^,]+)", tres)
    return mebibytes(found[1]) if found else 0
