"""A script workload whose ranks ask the CUDA driver whether they hold a context."""

import ctypes

import torch

from workloads.script.workload import Script


def contexts():
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    assert driver.cuInit(0) == 0
    count = 0
    for device in range(torch.cuda.device_count()):
        assert driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0
        count += active.value
    return count


class Watched(Script):
    def columns(self, latencies):
        held = sum(self.rank.gather(contexts()))
        torch.ones(1, device="cuda")  # to show that the driver would have told
        return super().columns(latencies) | {"contexts": held, "contexts_after_use": contexts()}
