"""This module holds every use of multiprocessing's private API."""

import os
import socket
import tempfile
from multiprocessing import forkserver, util
from typing import Any

# A socket's path may have 103 bytes on every system, and multiprocessing adds two names to the directory's.
_LONGEST_TMPDIR = 103 - len("/pymp-12345678/listener-12345678")


def make_socket_directory() -> None:
    """Make the directory for the sockets of this process and its ranks: in /tmp, if TMPDIR is too long."""
    usual = tempfile.gettempdir()
    if len(os.fsencode(usual)) > _LONGEST_TMPDIR:
        tempfile.tempdir = "/tmp"
    util.get_temp_dir()
    tempfile.tempdir = usual


def fork_server() -> int:
    """Fork this process to serve as its fork server, and return the server's process id.

    This process must have only one thread. multiprocessing would start a new Python, which would have to
    import everything again.
    """
    address = f"{util.get_temp_dir()}/worker-{os.getpid()}"
    alive, keep_alive = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        pid = os.fork()
        if pid == 0:
            try:
                os.close(keep_alive)
                forkserver.main(listener.detach(), alive, [])
            finally:
                os._exit(0)
    os.close(alive)
    client: Any = vars(forkserver)["_forkserver"]
    client._forkserver_address = address
    client._forkserver_alive_fd = keep_alive
    client._forkserver_pid = pid
    return pid
