"""This module keeps the caches of compiled kernels on the node's disk.

On NFS, ranks that compile at the same time fail with "Stale file handle".
"""

import os
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

_NETWORK = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "weka", "fuse.")


def defaults(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that put Triton's and Inductor's caches in a private folder on this node.

    A cache that the user has placed stays where it is.
    """
    folder = _private_folder()
    if folder is None:
        return {}
    found = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    if "TRITON_HOME" not in env:
        found["TRITON_CACHE_DIR"] = str(folder / "triton")
    return {name: value for name, value in found.items() if name not in env}


def _private_folder() -> Path | None:
    for root in (Path(tempfile.gettempdir()), Path("/tmp")):
        folder = root / f"shardsweep-cache-{os.getuid()}"
        with suppress(OSError):
            if not _on_network(root):
                folder.mkdir(mode=0o700, exist_ok=True)
                # Ranks run what they find there, so nobody else may be able to write to it.
                facts = folder.lstat()
                if facts.st_uid == os.getuid() and facts.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
                    return folder
    return None


def _on_network(directory: Path) -> bool:
    directory = directory.resolve()
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if directory.is_relative_to(mount.mountpoint)
    ]
    # If several are mounted at one path, the last one hides the others.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK)
