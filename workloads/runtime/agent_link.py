"""This module sends a rank's progress to its agent, through a socket so that a full disk cannot block it."""

import faulthandler
import json
import multiprocessing
import os
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from parallel import comm
from parallel.torch_internals import collectives_started

DUMP_STACKS = signal.SIGUSR1

_TORCH = Path(torch.__file__).parent
_WAITS = (str(_TORCH / "distributed"), str(_TORCH / "cuda"), comm.__file__)
_PACKAGES = sysconfig.get_path("purelib")


class Link:
    """A Link is a rank's connection to its agent.

    When the agent sends anything, a thread replies with where the rank is and whether it waits for a peer.
    That thread also ends the rank if its parent process dies.
    """

    def __init__(self, agent: socket.socket, rank: int) -> None:
        self.agent, self.rank = agent, rank
        self.device = torch.device("cpu")
        faulthandler.enable()
        faulthandler.register(DUMP_STACKS)
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, **facts: Any) -> None:
        """Send facts to the agent. Their names are fields of the agent's `Report`."""
        self.agent.send(json.dumps({"rank": self.rank, **facts}).encode())

    def _listen(self) -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        # The agent's message is left unread, because all ranks of a node share the socket and must see it.
        if self.agent in wait([parent.sentinel, self.agent]):
            with suppress(Exception):  # a partial answer still helps the diagnosis
                self._answer()
        parent.join()
        os._exit(1)

    def _answer(self) -> None:
        before = collectives_started()
        stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
        frame = next((frame for frame in reversed(stack) if not _in_library(frame.filename)), stack[-1])
        waiting = stack[-1].filename.startswith(_WAITS) or ".wait(" in (stack[-1].line or "")
        where = f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}"
        self.tell(where=where, waiting=waiting, collectives=before)
        # On a GPU, a rank that waits for a peer does so in whichever call next needs the device.
        if self.device.type == "cuda" and not torch.cuda.default_stream(self.device).query():
            self.tell(waiting=True)
        time.sleep(0.5)
        self.tell(moving=collectives_started() != before)


def _in_library(filename: str) -> bool:
    standard = filename.startswith(sysconfig.get_path("stdlib")) and not filename.startswith(_PACKAGES)
    return standard or filename.startswith((str(_TORCH), "<"))
