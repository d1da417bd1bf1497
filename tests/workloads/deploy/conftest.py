import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.fixture(scope="session")
def got(tmp_path_factory):
    """For a case's name, what it gave on each of the four ranks. `CASES=PART` runs only some."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.workloads.deploy.ranks", folder, os.environ.get("CASES", "")]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    ranks = [torch.load(file) for file in sorted(folder.glob("*.pt"))]
    return lambda name: [results[name] for results in ranks]
