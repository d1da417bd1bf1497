"""This module connects the agents of a job's nodes. The first node leads, and decides what runs next."""

import ipaddress
import json
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import DistError, TCPStore

from results.store.files import read_json, write_json

LOOPBACK = "127.0.0.1"


class PeerLost(Exception):
    """A node of the job did not answer in time. The message names it."""


class Nodes:
    """A Nodes object is one node's connection to the other nodes of its job, which `meet` opens."""

    def __init__(self, names: list[str] | None = None, index: int = 0, timeout_s: float = 60) -> None:
        self.names = names or ["localhost"]
        self.index = index
        self.timeout_s = timeout_s
        self.size = len(self.names)
        self.leads = index == 0
        self.address = LOOPBACK  # of the leader
        self._listen_on = LOOPBACK  # empty means every interface
        self._store: TCPStore | None = None
        self._round = 0

    def meet(self, address_file: Path, address: str) -> None:
        """Connect the nodes. The leader listens at `address`, and publishes its port in `address_file`."""
        if self.leads:
            self.address = address
            self._listen_on = address if _is_ours(address) else ""
            self._store = self.open_store()
            write_json(address_file, {"address": address, "port": self._store.port})
        else:
            found = self._await_address(address_file)
            try:
                self.address = str(socket.getaddrinfo(found["address"], None)[0][4][0])
                self._store = TCPStore(self.address, found["port"], timeout=self._timeout)
            except (OSError, DistError) as error:
                raise PeerLost(
                    f"node {self.names[0]} cannot be reached at {found['address']}: {error}"
                ) from None
        # On the leader, its name may resolve to loopback, so all nodes use the address that a follower found.
        try:
            self.address = self.gather(self.address)[1]
        finally:
            if self.leads:
                address_file.unlink()

    def open_store(self) -> TCPStore:
        """Start a TCP store on a free port of the job's address, rather than on every interface.

        Other stores in this process can join it by its port.
        """
        both = not self._listen_on and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in self._listen_on else socket.AF_INET
        listener = socket.create_server((self._listen_on, 0), family=family, dualstack_ipv6=both)
        return TCPStore(
            self._listen_on or LOOPBACK,
            listener.getsockname()[1],
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )

    def gather(self, value: Any) -> list[Any]:
        """Send a value to all nodes, and return the values of all nodes in order."""
        if self._store is None:
            return [value]
        self._round += 1
        self._set(f"{self._round}/{self.index}", value)
        return [self._get(f"{self._round}/{node}", node) for node in range(self.size)]

    def alarm(self, why: str = "") -> str:
        """Publish `why` as the reason to stop, and return the first reason that any node has published.

        An empty `why` only reads. Each `gather` clears the reason.
        """
        if self._store is None:
            return why
        key = f"{self._round}/alarm"
        try:
            if why:
                return self._store.compare_set(key, "", why).decode()
            return self._store.get(key).decode() if self._store.check([key]) else ""
        except DistError:
            raise PeerLost(self._cut_off()) from None

    def part(self) -> None:
        """Leave the job. The leader waits for the other nodes, because the store ends with it."""
        if self._store is not None:
            with suppress(PeerLost):
                self._set(f"parted/{self.index}", True)
                for node in range(self.size if self.leads else 0):
                    self._get(f"parted/{node}", node)

    @property
    def _timeout(self) -> timedelta:
        # Followers wait longer, so that it is the leader who says which node is missing.
        return timedelta(seconds=self.timeout_s + (0 if self.leads else 30))

    def _set(self, key: str, value: Any) -> None:
        assert self._store is not None
        try:
            self._store.set(key, json.dumps(value))
        except DistError:
            raise PeerLost(self._cut_off()) from None

    def _get(self, key: str, node: int) -> Any:
        assert self._store is not None
        try:
            return json.loads(self._store.get(key))
        except DistError:
            raise PeerLost(self._silent(node)) from None

    def _await_address(self, address_file: Path) -> dict[str, Any]:
        deadline = time.monotonic() + self._timeout.total_seconds()
        while time.monotonic() < deadline:
            os.close(os.open(address_file.parent, os.O_RDONLY))  # or NFS would remember that it was not there
            if found := read_json(address_file):
                return found
            time.sleep(0.2)
        raise PeerLost(self._silent(0))

    def _cut_off(self) -> str:
        """Return the message for a lost connection. It blames neither node, as either may be at fault."""
        return f"node {self.names[self.index]} lost contact with node {self.names[0]}"

    def _silent(self, node: int) -> str:
        return f"node {self.names[node]} did not answer within launcher.connect_timeout={self.timeout_s:g} s"


def _is_ours(address: str) -> bool:
    """Return whether the address is a numeric one on which this machine can listen."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET
        socket.create_server((address, 0), family=family).close()
    except (ValueError, OSError):
        return False
    return True
