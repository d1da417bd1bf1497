"""The private parts of multiprocessing that a runner uses."""

import os
import socket
from multiprocessing import forkserver
from pathlib import Path
from typing import Any


def fork_server(address: Path) -> int:
    """Make a fork of this process its fork server, and return its id. This process must have one thread.

    multiprocessing would start a new Python, which would have to import everything again.
    """
    alive, keep_alive = os.pipe()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        if not (pid := os.fork()):
            try:
                os.close(keep_alive)
                forkserver.main(listener.detach(), alive, [])
            finally:
                os._exit(0)
    os.close(alive)
    client: Any = vars(forkserver)["_forkserver"]
    client._forkserver_address, client._forkserver_alive_fd = str(address), keep_alive
    client._forkserver_pid = pid
    return pid
