"""What the fork server imports first. Collecting garbage meanwhile would add a quarter to the time."""

import gc
import importlib
import os
from contextlib import suppress

gc.disable()
for module in os.environ.pop("SHARDSWEEP_PRELOAD", "").split():
    with suppress(ImportError):  # the rank that needs it meets the error again, and reports it
        importlib.import_module(module)
gc.freeze()
gc.enable()
