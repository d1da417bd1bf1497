"""The probe: a run is every check, once for each node, each device, or the whole job."""

import socket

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
        self.findings = [] if keys.links_only else self._own_checks()
        if rank.world_size > 1:
            print(self.report(), flush=True)  # a link that hangs costs the point, but not its log
            between = links.survey(rank, keys.message_bytes, keys.iterations, keys.for_forecast)
            self.findings += between if rank.index == 0 else []

    def _own_checks(self) -> list[findings.Finding]:
        rank, keys, here = self.rank, self.config.workload, (self.host, str(self.rank.device))
        earlier = rank.gather(here)[: rank.index]
        leads_node = all(host != self.host for host, _ in earlier)
        found = software.survey(keys.packages) if leads_node else []
        if here not in earlier:
            if rank.device.type == "cpu" and (problem := machine.unseen_gpus(self.config)):
                found.append(findings.finding("hardware", "reserved gpus", status="fail", detail=problem))
            options = str(rank.device), leads_node, keys.matmul_size, keys.iterations
            found += run_isolated(device.checks, *options, limit_s=keys.check_timeout)
        return found

    def columns(self, latencies: list[float]) -> dict[str, Cell]:
        everyone = [one for found in self.rank.gather(self.findings) for one in found]
        rates = [one["tflops"] for one in everyone if one["check"] == "matmul bfloat16"]
        return {
            "checks_passed": sum(one["status"] == "pass" for one in everyone),
            "checks_failed": sum(one["status"] == "fail" for one in everyone),
            "tflops": min((float(rate) for rate in rates if rate), default=None),
        }

    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        return {"probe": [{"host": self.host, "device": str(self.rank.device), **f} for f in self.findings]}

    def report(self) -> str:
        return f"{self.host}, {self.rank.device}\n{findings.report(self.findings)}" if self.findings else ""
