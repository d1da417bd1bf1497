"""Reads from Slurm how much memory a job gets by default, and how much it may ask for."""

import getpass
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.slurm import client
from launcher.slurm.arrays import Shape

Fields = dict[str, str]


@dataclass(frozen=True)
class Offer:
    """MiB on each node of one job. The default is a range, as it depends on where the job lands."""

    least_default: int
    most_default: int
    limit: int
    scheduled: bool  # whether Slurm counts memory as a resource


def mebibytes(size: str) -> int:
    """A size as Slurm writes it. Anything else, such as UNLIMITED, is 0: Slurm's own word for no limit."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGT]?)B?", size.upper())
    return math.ceil(float(found[1]) * 1024 ** ("KMGT".index(found[2] or "M") - 1)) if found else 0


class Policy:
    """The site's partitions, nodes and QOS. Each is asked for once, and only when needed."""

    def offer(self, options: Mapping[str, Any], shape: Shape) -> Offer | None:
        """None if the site sets no default, and so gives a job all of a node's memory."""
        named = str(options.get("partition") or os.environ.get("SBATCH_PARTITION", "")).split(",")
        offers = [
            self._offer_in(partition, options, shape)
            for partition in self._partitions
            if partition["PartitionName"] in named or (named == [""] and partition["Default"] == "YES")
        ]
        if not (found := [offer for offer in offers if offer]):
            return None
        return Offer(
            min(offer.least_default for offer in found),
            max(offer.most_default for offer in found),
            min(offer.limit for offer in found),
            all(offer.scheduled for offer in found),
        )

    def _offer_in(self, partition: Fields, options: Mapping[str, Any], shape: Shape) -> Offer | None:
        config, name = client.config(), partition["PartitionName"]
        per_gpu = _per_gpu(partition) or _per_gpu(config) if shape.gpus else 0
        per_cpu, per_node = _setting("Def", partition, config)
        if not (per_gpu or per_cpu or per_node):
            return None
        nodes = [node for node in self._nodes if name in node.get("Partitions", "").split(",")]
        nodes = [node for node in nodes if shape.gpus and "gpu" in node.get("Gres", "")] or nodes
        if not nodes:
            return None

        selection = partition.get("SelectTypeParameters", "NONE")
        selection = config.get("SelectTypeParameters", "") if selection == "NONE" else selection
        whole = options.get("exclusive") is True or partition.get("OverSubscribe") == "EXCLUSIVE"
        whole = whole or config.get("SelectType") == "select/linear"
        most_per_cpu, most_per_node = _setting("Max", partition, config)
        least, most, limits = [], [], []
        for node in nodes:
            cpus, threads = int(node.get("CPUEfctv") or node["CPUTot"]), int(node.get("ThreadsPerCore", 1))
            room = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
            # Slurm may round a job's CPUs up to whole cores.
            few, many = (cpus, cpus) if whole else (shape.cpus_per_node, shape.cpus_per_node * threads)
            least.append(per_gpu * shape.ranks_per_node or per_node or per_cpu * few)
            most.append(min(room, per_gpu * shape.ranks_per_node or per_node or per_cpu * many))
            # Past MaxMemPerCPU, Slurm adds CPUs while the node has them.
            limits.append(min(room, most_per_node or room, most_per_cpu * cpus or room))
        limit = sorted(limits)[-min(shape.nodes, len(limits))]
        limit = min([limit, *self._qos_limits(partition, options, shape.nodes)])
        return Offer(min(least), max(most), limit, "MEMORY" in selection.upper())

    def _qos_limits(self, partition: Fields, options: Mapping[str, Any], nodes: int) -> list[int]:
        """Slurm takes a job that is over one of these, and then keeps it pending for ever."""
        if not re.search("limits|safe|all", client.config().get("AccountingStorageEnforce", "")):
            return []
        account = options.get("account") or os.environ.get("SBATCH_ACCOUNT")
        ours = [row for row in self._associations if account in (None, row[0])]
        asked = options.get("qos") or os.environ.get("SBATCH_QOS")
        names = {partition.get("QoS"), *([asked] if asked else (row[1] or "normal" for row in ours))}
        limits = []
        for per_node, *per_job in [row[2:] for row in ours] + [
            row[1:] for row in self._qos if row[0] in names
        ]:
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
    said = client.ask("sacctmgr", "--noheader", "--parsable2", "show", *query)
    return [line.split("|") for line in said.splitlines()]


def _setting(kind: str, partition: Fields, config: Fields) -> tuple[int, int]:
    """DefMem or MaxMem, per CPU and per node. A partition's replaces the cluster's, of either form."""
    for source in (partition, config):
        per_cpu, per_node = (mebibytes(source.get(f"{kind}MemPer{unit}", "")) for unit in ("CPU", "Node"))
        if per_cpu or per_node:
            return per_cpu, per_node
    return 0, 0


def _per_gpu(source: Fields) -> int:
    found = re.search(r"DefMemPerGPU=(\d+)", source.get("JobDefaults", ""))
    return int(found[1]) if found else mebibytes(source.get("DefMemPerGPU", ""))


def _memory_in(tres: str) -> int:
    found = re.search(r"(?:^|,)mem=([^,]+)", tres)
    return mebibytes(found[1]) if found else 0
