"""A private Slurm whose nodes can be cut off: each has a network of its own, and all share the files.

The networks lead nowhere else, and go with the processes that hold them.
"""

import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launcher.harness import wait_until
from tests.launcher.slurm import cluster as private

ADDRESSES = {"login": "10.0.0.10", "n1": "10.0.0.11", "n2": "10.0.0.12"}
SLURM = """\
ClusterName=hosts
SlurmctldHost=login({login})
NodeName=n1 NodeAddr={n1} CPUs=4
NodeName=n2 NodeAddr={n2} CPUs=4
PartitionName=main Nodes=ALL Default=YES
"""


class Hosts(private.Cluster):
    """Commands run on the login host."""

    def __init__(self, home):
        super().__init__(home)
        self.env.pop("GLOO_SOCKET_IFNAME", None)
        self.holders = {}

    def on(self, host):
        """The words that run a command on a host."""
        return "nsenter", "--net", "--uts", f"--target={self.holders[host]}"

    def run(self, *command, check=True, host="login"):
        return super().run(*self.on(host), *map(str, command), check=check)

    def plug(self, node, state):
        self.run("ip", "link", "set", f"to-{node}", state)


def why_not():
    return private.why_not() if shutil.which("ip", path=private.PATH) else "separate hosts need iproute2"


@contextmanager
def start():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        hosts = Hosts(home)
        for host in ADDRESSES:
            hold = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {host} && echo ready && exec cat"]
            holder = stack.enter_context(
                subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            assert holder.stdout.readline() == b"ready\n"
            hosts.holders[host] = holder.pid
        _connect(hosts)

        (home / "slurm.conf").write_text(
            (private.COMMON + private.DAEMONS + SLURM).format(home=home, **ADDRESSES)
        )
        stack.enter_context(hosts.munge())
        stack.enter_context(hosts.daemon("slurmctld", "-D", "-c", enter=hosts.on("login")))
        for node in ("n1", "n2"):
            stack.enter_context(hosts.daemon("slurmd", "-D", "-N", node, enter=hosts.on(node)))
        wait_until(lambda: hosts.run("sinfo", "-hN", "-o", "%T", check=False).split() == ["idle"] * 2, 120)
        yield hosts


def _connect(hosts):
    hosts.run("ip", "link", "add", "eth0", "type", "bridge")
    for node in ("n1", "n2"):
        far_end = ("peer", "name", "eth0", "netns", hosts.holders[node])
        hosts.run("ip", "link", "add", f"to-{node}", "type", "veth", *far_end)
        hosts.run("ip", "link", "set", f"to-{node}", "master", "eth0", "up")
    for host, address in ADDRESSES.items():
        hosts.run("ip", "address", "add", f"{address}/24", "dev", "eth0", host=host)
        for link in ("lo", "eth0"):
            hosts.run("ip", "link", "set", link, "up", host=host)
