"""What jobs ask of a site's memory. They are submitted to a real Slurm, with `true` for a runner."""

import json
import re

import pytest

from launcher.cli import main
from launcher.slurm import client
from launcher.slurm.keys import mebibytes
from results.store.folder import SweepFolder
from tests.launcher.harness import wait_until
from tests.workloads.diffusion.models import pipelines
from workloads.diffusion.spec import DiffusionSpec
from workloads.pipeline.spec import PipelineSpec
from workloads.registry import config_of

SWEEP = ("launcher=slurm", "launcher.python=true", "baseline=false")


@pytest.fixture
def submit(tmp_path, monkeypatch, capsys):
    """Submits one job whose ranks need so many GiB each. Returns its --mem, and the notes."""

    def run(gib, *overrides):
        monkeypatch.setattr(DiffusionSpec, "host_memory", lambda config: gib and gib * 2**30)
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        assert main([*SWEEP, "launcher.detach=true", *overrides, f"out={out}"]) == 0
        (script,) = out.glob("jobs/*/sbatch.sh")
        asked = re.search(r"^#SBATCH --mem=(.*)", script.read_text(), re.M)
        notes = re.findall(r"^note: (.*)", capsys.readouterr().out.replace("\n  ", " "), re.M)
        run.folder = SweepFolder(out)
        return asked and asked[1], "\n".join(notes)

    return run


def granted(cluster, folder):
    """MiB in all, once Slurm has started the job."""
    asked = (
        "--noheader",
        "--states=all",
        "--Format=State:|,tres-alloc:",
        f"--jobs={folder.jobs()[0].slurm_id}",
    )
    wait_until(lambda: not cluster.run("squeue", *asked).startswith("PENDING"), 60)
    return mebibytes(re.search(r"mem=(\w+)", cluster.run("squeue", *asked))[1])


# A rank has two CPUs, and so 4 GiB by default. A node has 32 GiB and 8 CPUs.
CASES = [
    (7, "degree=4 launcher.gpus_per_node=2", "14336M", 28672, "default is 8 GiB, so it asks for 14 GiB"),
    (4, "degree=2", None, 8192, ""),
    (None, "", None, 4096, ""),
    (7, "launcher.partition=roomy", None, 8192, ""),
    (7, "launcher.partition=per_gpu", None, 8000, ""),
    (12, "launcher.partition=per_gpu launcher.exclusive=true", None, 32000, ""),
    (7, "launcher.partition=per_node", "7168M", 7168, "default is 5.9 GiB"),
    (7, "launcher.exclusive=true", None, 16384, ""),
    (7, "launcher.partition='gpu,roomy'", "8192M", 8192, "so it asks for 8 GiB"),
    (40, "", "32768M", 32768, "need 40 GiB of host memory, and the most that it can ask for is 32 GiB"),
    (7, "launcher.partition=node_cap", "6144M", 6144, "the most that it can ask for is 6 GiB"),
    (7, "launcher.partition=cpu_cap", "4096M", 4096, "the most that it can ask for is 4 GiB"),
    (
        7,
        "launcher.partition=forbids",
        None,
        4096,
        "refuses --mem=7168M, so none is asked for: sbatch: error: memory",
    ),
    (7, "launcher.mem=1GiB", "1024M", 1024, "need 7 GiB of host memory, and launcher.mem=1GiB gives 1 GiB"),
    (7, "launcher.mem=1G", "1G", 1024, "need 7 GiB of host memory, and launcher.mem=1G gives 1 GiB"),
    (7, "launcher.mem_per_cpu=4G", None, 8192, ""),
]


def test_a_job_gets_what_it_needs_and_the_site_allows(strict_cluster, reach, submit):
    """All are submitted first, to wait for them once."""
    reach(strict_cluster)
    folders = []
    for gib, overrides, mem, _, note in CASES:
        asked, said = submit(gib, *overrides.split())
        assert asked == mem and note in said and bool(note) == bool(said), (overrides, asked, said)
        folders.append(submit.folder)
    assert [granted(strict_cluster, folder) for folder in folders] == [case[3] for case in CASES]
    assert folders[0].plan.points[0].config["launcher"]["mem"] is None


def test_a_partition_of_whole_nodes_as_slurm_26_05_shows_it(strict_cluster, reach, submit, monkeypatch):
    """The job gets 16 GiB there, with its node's 8 CPUs, and --mem would give it less."""
    reach(strict_cluster)
    ask = client.ask
    monkeypatch.setattr(
        client, "ask", lambda *args, **more: ask(*args, **more).replace("ExclusiveUser=NO", "Exclusive=NODE")
    )
    assert submit(7) == (None, "")


def test_a_site_with_no_default_is_asked_for_nothing(cluster, reach, submit):
    reach(cluster)
    assert submit(40) == (None, "")


def test_a_site_that_does_not_schedule_memory_is_asked_for_nothing(cluster, reach, submit):
    reach(cluster).run("scontrol", "update", "PartitionName=other", "DefMemPerCPU=2048")
    asked, said = submit(7, "launcher.partition=other")
    assert asked is None and "default is 4 GiB; Slurm does not schedule memory here" in said


def test_a_dry_run_says_what_a_real_model_needs_and_resume_asks_for_it(
    strict_cluster, reach, tmp_path, capsys
):
    assert main([*SWEEP, "model=flux", "degree=2", "dry_run=true", f"out={tmp_path}"]) == 0
    folder = SweepFolder(tmp_path)
    need = 2 * DiffusionSpec.host_memory(config_of(folder.plan.points[0]))
    assert f"note: a node may need up to {need / 2**30:g} GiB" in capsys.readouterr().out
    reach(strict_cluster)
    assert main(["resume", str(tmp_path), "--detach"]) == 0
    asked = strict_cluster.run("squeue", "-h", "-t", "all", "-o", "%m", "-j", folder.jobs()[-1].slurm_id)
    assert mebibytes(asked) * 2**20 == need > 8 * 2**30


def test_offloaded_weights_are_asked_for_once_a_node(strict_cluster, reach, submit):
    reach(strict_cluster)
    asked, _ = submit(1, "model=flux", "offload=1", "degree=4", "launcher.gpus_per_node=2")
    assert mebibytes(asked) * 2**20 - 2 * 2**30 == pytest.approx(23.7e9, rel=0.01)
    assert granted(strict_cluster, submit.folder) == 2 * mebibytes(asked)


def test_a_pipelines_weights_are_counted_though_they_had_yet_to_be_downloaded(
    strict_cluster, reach, submit, tmp_path_factory, monkeypatch
):
    saved = tmp_path_factory.mktemp("wan")
    pipelines.wan().save_pretrained(saved)
    (weights,) = saved.glob("transformer/*.safetensors")
    weights.unlink()

    def download(config):
        size = 10 * 2**30
        header = json.dumps({"weight": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
        with weights.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.truncate(file.tell() + size)  # a sparse file

    monkeypatch.setattr(PipelineSpec, "fetch", download)
    reach(strict_cluster)
    asked, _ = submit(None, "workload=pipeline", f"model.checkpoint={saved}", "offload=1")
    assert asked and mebibytes(asked) // 1024 == 14


@pytest.mark.long
def test_a_request_stays_within_the_limits_of_its_qos_and_account(start_cluster, reach, submit):
    more = "DefMemPerCPU=2048\nAccountingStorageEnforce=limits,qos\n"
    with start_cluster(accounting=True, selection="CR_CPU_Memory", more=more) as cluster:
        manage = ("sacctmgr", "--immediate")
        reach(cluster).run(*manage, "modify", "qos", "normal", "set", "MaxTRESPerNode=mem=6G")
        cluster.run(*manage, "add", "qos", "big", "MaxTRES=mem=20G")
        cluster.run(*manage, "modify", "user", "root", "set", "qos+=big")
        two_nodes = ("degree=2", "launcher.gpus_per_node=1")
        for overrides, each, nodes in [((), 6144, 1), (("launcher.qos=big", *two_nodes), 10240, 2)]:
            assert submit(12, *overrides)[0] == f"{each}M"
            assert granted(cluster, submit.folder) == each * nodes
        cluster.run(*manage, "modify", "user", "root", "set", "GrpTRES=mem=5G")
        assert submit(12)[0] == "5120M" and granted(cluster, submit.folder) == 5120
