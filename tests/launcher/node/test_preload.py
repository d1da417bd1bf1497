"""Whatever a preloaded module does, ranks start, and inherit none of it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

# Forks a child as the runner does, which says what it has inherited.
PARENT = """
import json, multiprocessing, os, sys

def child():
    print(json.dumps([sorted({"before", "hazard", "after"} & sys.modules.keys()), os.environ.get("MARK")]))
    exec(os.environ["THEN"])

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["launcher.node.preload"])
    process = multiprocessing.get_context("forkserver").Process(target=child)
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""
DRIVER = "static int up; void cuInit(int f) { up = 1; } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"


def inherited(folder, hazard, then="pass"):
    for name, text in {"parent": PARENT, "before": "", "after": ""}.items():
        (folder / f"{name}.py").write_text(text)
    (folder / "hazard.py").write_text(f"import os; os.environ['MARK'] = 'left'\n{hazard}")
    env = {"SHARDSWEEP_PRELOAD": "before hazard after", "PYTHONPATH": f"{ROOT}:{folder}", "THEN": then}
    command = [sys.executable, folder / "parent.py"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "hazard",
    [
        "raise RuntimeError",
        "raise SystemExit",
        "os.abort()",
        "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()",
    ],
)
def test_a_module_that_is_unsafe_to_fork_after_is_left_to_the_ranks(tmp_path, hazard):
    assert inherited(tmp_path, hazard) == [["before"], None]


@pytest.mark.skipif(not shutil.which("cc"), reason="builds a stub of the CUDA driver")
@pytest.mark.parametrize(
    ("call", "expected"), [("", [["after", "before", "hazard"], "left"]), (".cuInit(0)", [["before"], None])]
)
def test_loading_the_driver_is_safe_and_initialising_it_is_not(tmp_path, call, expected):
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "stub.so", "-xc", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    assert inherited(tmp_path, f"import ctypes; ctypes.CDLL('{tmp_path}/stub.so'){call}") == expected


@pytest.mark.gpu
@pytest.mark.parametrize("ask", ["cuda.get_device_capability()", "_C._cuda_getDeviceCount()"])
def test_a_rank_gets_its_gpu_after_a_module_has_asked_for_it(tmp_path, ask):
    then = "import torch; assert torch.ones(2, device='cuda').sum() == 2"
    assert inherited(tmp_path, f"import torch; torch.{ask}", then) == [["before"], None]
