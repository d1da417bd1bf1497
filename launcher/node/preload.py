"""This module imports the ranks' modules in the fork server, except those after which forking is unsafe.

A process that has initialised CUDA cannot hand a GPU to its children. torchao, bitsandbytes and xformers
initialise it on import, and diffusers imports them if they are installed. That cannot be undone, so each
import is tried in a fork. If the import does no harm, the fork carries on as the server. Otherwise its parent
does, and each rank imports the remaining modules itself.
"""

import ctypes
import gc
import importlib
import os
import sys
import threading

VARIABLE = "SHARDSWEEP_PRELOAD"  # it lists the modules to import, in order

_CUDA_ERROR_NOT_INITIALIZED = 3


def preload(modules: list[str]) -> None:
    gc.disable()  # collecting meanwhile would add a quarter to the time
    for module in modules:
        if not _go_on_with(module):
            print(f"Each rank imports {module} for itself", flush=True)
            break
    gc.freeze()
    gc.enable()


def _go_on_with(module: str) -> bool:
    """Try to import a module in a fork, and return whether that was safe.

    Only one process returns: the fork if the import was safe, and otherwise this process.
    """
    verdict, tell = os.pipe()
    child = os.fork()
    if child == 0:
        if hazard := _import(module):
            print(f"Importing {module} {hazard}", flush=True)
            os._exit(0)
        os.write(tell, b"safe")
    os.close(tell)
    safe = not child or bool(os.read(verdict, 4))
    os.close(verdict)
    if child:
        os.waitpid(child, 0)  # multiprocessing takes the server for alive as long as this process is
        if safe:
            os._exit(0)
    return safe


def _import(module: str) -> str | None:
    """Import a module, and return what it did that a forked rank must not inherit, if anything."""
    threads = threading.active_count()
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:  # the rank that needs it meets this again, and reports it
        return f"raised {type(error).__name__}"
    if _cuda_initialised():
        return "initialised CUDA"
    return "started a thread" if threading.active_count() > threads else None


def _cuda_initialised() -> bool:
    """Return whether CUDA is initialised, by torch or by a library that called the driver directly."""
    if "torch.cuda" in sys.modules and sys.modules["torch.cuda"].is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


if VARIABLE in os.environ:  # the server can only import, not call
    preload(os.environ.pop(VARIABLE).split())
