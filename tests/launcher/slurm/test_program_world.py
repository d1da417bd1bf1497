"""What a program finds on a real Slurm."""

import json
import shlex
import venv

import pytest

from tests.support import run_grids

# It saves its environment and its Python, under its rank or its node's.
SCRIPT = """
import json, os, sys
place = os.environ.get("RANK") or os.environ["NODE_RANK"]
with open(f"{sys.argv[1]}/{place}.seen", "w") as file:
    json.dump(dict(os.environ, prefix=sys.prefix), file)
"""


@pytest.fixture(scope="module")
def seen(cluster, tmp_path_factory):
    """What four ranks on two nodes saw, and then what one program on each node did."""
    folder = tmp_path_factory.mktemp("world")
    (folder / "look.py").write_text(SCRIPT)
    venv.create(folder / "env", symlinks=True)
    (folder / "site.sh").write_text(f". {shlex.quote(str(folder))}/env/bin/activate\n")
    keys = {
        "workload": "script",
        "workload.path": str(folder / "look.py"),
        "workload.args": [["${point_dir}"]],
    }
    site = {"launcher": "slurm", "launcher.gpus_per_node": 2, "launcher.setup": [[f". {folder}/site.sh"]]}
    grid = {"workload.per_rank": [True, False], "degree": 4, "device": "cpu"}
    sweep = run_grids(folder, [grid], keys | site, "baseline=false", env=cluster.env)
    assert list(sweep.table["status"]) == ["ok", "ok"], sweep.process.stdout
    files = (sorted((sweep.path / "points" / point).glob("*.seen")) for point in sweep.table["point"])
    return folder, *([json.loads(file.read_text()) for file in found] for found in files)


def test_slurms_variables_and_torchruns_describe_one_world(seen):
    _, ranks, _ = seen
    same = {
        "SLURM_PROCID": "RANK",
        "SLURM_LOCALID": "LOCAL_RANK",
        "SLURM_NODEID": "GROUP_RANK",
        "SLURM_NTASKS": "WORLD_SIZE",
        "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    }
    assert [(env["SLURM_PROCID"], env["SLURM_NTASKS"]) for env in ranks] == [(str(n), "4") for n in range(4)]
    assert all(env[slurms] == env[torchruns] for env in ranks for slurms, torchruns in same.items())


def test_a_program_that_starts_its_own_ranks_is_not_taken_for_one_of_sruns_tasks(seen):
    _, _, nodes = seen
    assert [(env["NODE_RANK"], env["NPROC_PER_NODE"]) for env in nodes] == [("0", "2"), ("1", "2")]
    assert not any(env.keys() & {"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"} for env in nodes)


def test_a_script_runs_in_the_python_that_the_set_up_activates(seen):
    folder, ranks, nodes = seen
    assert {env["prefix"] for env in (*ranks, *nodes)} == {str(folder / "env")}
