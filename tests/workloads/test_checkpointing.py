"""A program whose checkpoints are written by a process of torch's own."""

import os

import pytest

from tests.support import run_sweep

SCRIPT = """
import sys, time, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    kind = AsyncCheckpointerType.PROCESS
    dcp.async_save({"w": torch.ones(2)}, checkpoint_id=sys.argv[1], async_checkpointer_type=kind).result()
    time.sleep(1)
"""


@pytest.mark.long
def test_the_writer_of_checkpoints_is_no_rank(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    keys = "workload=script", f"workload.path={tmp_path}/train.py", "workload.args=['${point_dir}/saved']"
    row = run_sweep(tmp_path, *keys, "device=cpu", env=os.environ | {"DCP_USE_PREFIX_STORE": "1"}).row()
    assert row["status"] == "ok", row["reason"]
