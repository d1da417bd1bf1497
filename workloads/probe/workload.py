"""This module runs the probe: software checks on each node, checks of each device, and then the links."""

import socket
from itertools import chain

from results.store.records import Cell
from workloads.base import Rank, Workload
from workloads.config import PointConfig
from workloads.probe import device, findings, links, software
from workloads.probe.isolated import run_isolated
from workloads.probe.spec import ProbeSpec
from workloads.runtime import machine


class Probe(Workload[ProbeSpec]):
    TYPED = True

    def __init__(self, config: PointConfig[ProbeSpec], rank: Rank) -> None:
        super().__init__(config, rank)
        self.host = socket.gethostname()
        self.findings: list[findings.Finding] = []

    def run(self) -> None:
        rank, keys = self.rank, self.config.workload
        self.findings = [] if keys.links_only else self._local_checks()
        if rank.world_size > 1:
            print(self.report(), flush=True)  # if a link hangs, the log still has these findings
            link_findings = links.survey(rank, keys.message_bytes, keys.iterations, keys.for_forecast)
            if rank.index == 0:
                self.findings += link_findings

    def _local_checks(self) -> list[findings.Finding]:
        """Check this rank's node and device, unless a lower rank shares them and so checks them."""
        rank, keys = self.rank, self.config.workload
        here = self.host, str(rank.device)
        earlier = rank.gather(here)[: rank.index]
        leads_node = all(host != self.host for host, _ in earlier)
        found = software.survey(keys.packages) if leads_node else []
        if here not in earlier:
            problem = machine.unseen_gpus(self.config) if rank.device.type == "cpu" else None
            if problem:
                found.append(findings.finding("hardware", "reserved gpus", status="fail", detail=problem))
            options = str(rank.device), leads_node, keys.matmul_size, keys.iterations
            found += run_isolated(device.checks, *options, limit_s=keys.check_timeout)
        return found

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        rows = list(chain.from_iterable(self.rank.gather(self.findings)))
        rates = [row["tflops"] for row in rows if row["check"] == "matmul bfloat16"]
        return {
            "checks_passed": sum(row["status"] == "pass" for row in rows),
            "checks_failed": sum(row["status"] == "fail" for row in rows),
            "tflops": min((float(rate) for rate in rates if rate), default=None),
        }

    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        return {"probe": [{"host": self.host, "device": str(self.rank.device), **f} for f in self.findings]}

    def report(self) -> str:
        return f"{self.host}, {self.rank.device}\n{findings.report(self.findings)}" if self.findings else ""
