import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tests.workloads.deploy.ranks import LONG


def pytest_itemcollected(item):
    """Mark a test as long if it reads a case in `LONG`."""
    if "got" in item.fixturenames and hasattr(item, "callspec"):
        given = item.callspec.params
        if given.get("case", f"plan {given.get('model')} {given.get('degrees')}") in LONG:
            item.add_marker(pytest.mark.long)


@pytest.fixture(scope="session")
def got(tmp_path_factory, long_run):
    """For a case's name, what it gave on each of the four ranks. `CASES=PART` runs only some."""
    folder = tmp_path_factory.mktemp("ranks")
    arguments = folder, "long" if long_run else "quick", os.environ.get("CASES", "")
    command = [sys.executable, "-m", "tests.workloads.deploy.ranks", *arguments]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    ranks = [torch.load(file) for file in sorted(folder.glob("*.pt"))]
    return lambda name: [results[name] for results in ranks]
