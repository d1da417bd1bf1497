"""Workloads that misbehave on purpose. Ranks import them as they would a user's own."""

import gc
import os
import time
from unittest.mock import patch

import psutil
import torch

from parallel.comm import Transfer
from parallel.kernel import Kernel
from workloads.base import Workload
from workloads.diffusion.workload import Diffusion


class BrokenExchange(Diffusion):
    """Each strategy with one plausible bug in what it sends."""

    def __init__(self, config, rank):
        super().__init__(config, rank)
        mesh = rank.mesh
        trade, gather, send = mesh.ulysses.all_to_all, mesh.patch.all_gather, mesh.pipefusion.send
        mesh.ulysses.all_to_all = lambda x, *sizes: trade(x.roll(1, 0), *sizes)  # off by one token
        mesh.ring.shift = lambda x, rows: Transfer(mesh.traffic, None, x)  # the block never leaves
        mesh.tensor.all_reduce = lambda x: x
        mesh.patch.all_gather = lambda x, sizes, dim, **kw: gather(
            x.flip(0) if dim == 2 else x, sizes, dim, **kw
        )
        mesh.pipefusion.send = lambda x, to: send(x.roll(1, 1), to)
        mesh.cfg.all_gather = lambda x, sizes: Transfer(mesh.traffic, None, [x, x])


class Inspected(Diffusion):
    """Reports what a generation leaves behind, and how its transfers overlap with computing."""

    def __init__(self, config, rank):
        super().__init__(config, rank)
        attention, kernel = self.denoiser.attention, self.denoiser.attention.kernel
        self.in_flight, self.left_behind, self.firsts = [], [], []
        in_flight = self.in_flight

        class Spy(Kernel):
            def _run(self, *args):
                in_flight.append(len(rank.mesh.traffic.in_flight))
                return super()._run(*args)

        attention.kernel = Spy(kernel.backend)

    def run(self):
        self.result = {}
        before = _live_tensor_bytes()
        super().run()
        self.firsts.append(self.result["output"].clone())
        kept = sum(x.untyped_storage().nbytes() for x in [*self.result.values(), self.firsts[-1]])
        # gloo's thread lets go of a finished collective's tensors a moment after `wait` returns.
        deadline = time.monotonic() + 5
        while (extra := _live_tensor_bytes() - before - kept) > 0 and time.monotonic() < deadline:
            time.sleep(0.05)
        self.left_behind.append(extra)

    def columns(self, latencies):
        return {
            "left_behind": max(self.rank.gather(max(self.left_behind))),
            "replays": all(self.rank.gather(all(x.equal(self.firsts[0]) for x in self.firsts))),
            "most_in_flight": max(self.rank.gather(max(self.in_flight))),
            "blocks_held": str(self.rank.gather(len(self.model.blocks))),
        }


def _live_tensor_bytes():
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Scripted(Workload):
    """Does what `workload.act` says."""

    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.act, self.runs = config["workload"]["act"], 0
        self.output = torch.ones(4)

    def run(self):
        self.runs += 1
        second = self.rank.index == 1
        if self.act == "slow_first_call":
            time.sleep(2 if self.runs == 1 else 0.1)
        elif self.act == "take_turns_being_slow":
            time.sleep(0.3 if self.runs % 2 == self.rank.index else 0)
        elif self.act == "leave_a_gather_pending":
            time.sleep(0.3 if second else 0)
            self.rank.mesh.data.all_gather(self.output, [4] * self.rank.world_size, overlap=True)
        elif self.act == "large":
            torch.ones(100_000_000)
        elif self.act == "nan" and second:
            self.output = torch.full((4,), torch.nan)
        elif self.act == "disagree" and second:
            self.output = torch.zeros(4)
        elif self.act == "raise" and second:
            raise ValueError("no such luck")

    def outputs(self):
        return {"output": self.output}

    def columns(self, latencies):
        return {
            "threads": torch.get_num_threads(),
            "pid": os.getpid(),
            "seen": str(self.rank.gather(os.environ.get("STAMP"))),
            "listening": " ".join(sorted(set().union(*self.rank.gather(_listening_addresses())))),
        }


def _listening_addresses():
    """Of this rank, the server that forked it and the agent."""
    family = [
        one
        for one in (psutil.Process(), *psutil.Process().parents())
        if one.pid and os.getsid(one.pid) == os.getsid(0)
    ]
    return {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}


class TooLarge(Diffusion):
    def run(self):
        torch.empty(2**60, dtype=torch.uint8)


class BrokenKernel(Diffusion):
    """Its tuned attention has the wrong scale, on every rank alike."""

    def __init__(self, config, rank):
        super().__init__(config, rank)
        self.kernel = self.denoiser.attention.kernel = Kernel("flash", scale=0.02)


class BrokenFusion(Diffusion):
    """Its compiled MLP forgets the GELU. Eager blocks never take that path."""

    def run(self):
        with patch("workloads.kernels.fused._linear_gelu", lambda x, weight, bias: x @ weight.T + bias):
            super().run()
