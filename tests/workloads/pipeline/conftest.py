import pytest
import torch

from tests.support import ONCE, run_grids
from tests.workloads.diffusion.models import pipelines
from tests.workloads.pipeline import cases


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sd3")
    torch.manual_seed(0)
    pipelines.sd3(three_five=False).save_pretrained(folder, variant="fp16")
    return folder


@pytest.fixture(scope="session")
def sweep(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "conf/workload").mkdir(parents=True)
    (folder / "conf/workload/decodes.yaml").write_text(cases.DECODES)
    cases.picture().save(folder / "start.png")
    return run_grids(folder, cases.grids(checkpoint, folder / "start.png"), ONCE)
