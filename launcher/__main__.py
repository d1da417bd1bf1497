"""This module is `python -m launcher`. Jobs run it by its path, so shardsweep need not be installed."""

import gc
import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    # `-m` puts the working directory first, where a user's own `parallel.py` or `results/` would shadow ours.
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() != root:
        del sys.path[0]
    if root not in (Path(entry).resolve() for entry in sys.path):
        sys.path.insert(0, str(root))

    from shardsweep import _main

    status = _main()
    gc.freeze()  # otherwise Python searches all of torch or pandas for garbage as it exits
    sys.exit(status)
