"""What is asked of Slurm. None of this needs one."""

import shlex
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.cli import main
from launcher.planning import jobs
from launcher.slurm import arrays, client
from launcher.slurm.keys import minutes
from results.store.folder import SweepFolder
from results.store.logs import failure_note
from tests.launcher.harness import FAULTY, QUICK, statuses
from tests.support import plan
from workloads.runtime import machine

SLURM = (*FAULTY, *QUICK, "launcher=slurm")


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """Returns the options of each script."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(*overrides):
        assert main(["-m", *SLURM, *overrides, "dry_run=true", f"out={tmp_path}/sweep"]) == 0
        return [options_of(script) for script in sorted(tmp_path.glob("sweep/jobs/*/sbatch.sh"))]

    return run


def options_of(script):
    lines = [
        shlex.split(line[8:])[0] for line in script.read_text().splitlines() if line.startswith("#SBATCH ")
    ]
    return dict(line[2:].partition("=")[::2] for line in lines)


def test_each_job_asks_for_what_its_points_need(dry_run, tmp_path, capsys):
    scripts = dry_run("degree=1,2,4,6,8", "launcher.gpus_per_node=4")
    asked = [(options["nodes"], options["gres"]) for options in scripts]
    assert asked == [("1", "gpu:1"), ("1", "gpu:2"), ("1", "gpu:4"), ("2", "gpu:3"), ("2", "gpu:4")]
    assert statuses(tmp_path / "sweep") == ["pending"] * 5
    said = capsys.readouterr().out
    assert "2 nodes × 3 GPUs" in said and said.count("#SBATCH --gres=") == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), {"gres": "gpu:2"}),
        (("launcher.gpu_type=h100",), {"gres": "gpu:h100:2"}),
        (("launcher.gpu_request=gpus_per_node", "launcher.gpu_type=h100"), {"gpus-per-node": "h100:2"}),
        (("launcher.gpu_request=none", "launcher.exclusive=true"), {"exclusive": ""}),
        (("device=cpu", "launcher.mem_per_gpu=8G"), {}),
        (("device=cpu", "launcher.mem_per_cpu=2G"), {"mem-per-cpu": "2G"}),
        (("+launcher.sbatch.gres=nvme:100",), {"gres": "gpu:2,nvme:100"}),
        (("device=cpu", "launcher.constraint='a|b $(c)'"), {"constraint": "a|b $(c)"}),
    ],
)
def test_the_script_holds_only_the_sites_options(dry_run, overrides, expected):
    (options,) = dry_run("degree=2", *overrides)
    always = {"nodes", "ntasks-per-node", "cpus-per-task", "time", "job-name", "output", "open-mode"}
    always.add("requeue")
    assert {name: value for name, value in options.items() if name not in always} == expected


def test_a_site_file_chooses_slurm_and_the_command_line_outranks_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (
        main(
            [
                *FAULTY,
                "site=example",
                "launcher.qos=long",
                "launcher.account=mine",
                "dry_run=true",
                f"out={tmp_path}",
            ]
        )
        == 0
    )
    (script,) = tmp_path.glob("jobs/*/sbatch.sh")
    expected = {"partition": "gpu", "qos": "long", "account": "mine", "time": "120", "mail-type": "FAIL"}
    assert options_of(script).items() >= expected.items()
    assert script.read_text().index("\nmodule load cuda\n") < script.read_text().index("\nsrun ")


@pytest.mark.parametrize(("written", "expected"), [("30:00", "30"), ("2:00:00", "120"), ("1800", "1800")])
def test_an_unquoted_time_in_a_site_file_means_what_it_does_to_sbatch(dry_run, tmp_path, written, expected):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "ours.yaml").write_text(f"# @package launcher\ntime: {written}\n")
    (options,) = dry_run("--config-dir", str(tmp_path), "site=ours")
    assert options["time"] == expected


def test_a_failing_setup_line_ends_the_job_and_is_named(dry_run, tmp_path):
    lines = ["load() { false; SEEN=loaded; }", "load  # as module does", "echo $SEEN", "(exit 3)", "echo on"]
    dry_run(f"launcher.setup={lines}")
    (script,), log = tmp_path.glob("sweep/jobs/*/sbatch.sh"), tmp_path / "sweep" / "log"
    done = subprocess.run(["/bin/bash", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "loaded\n")
    log.write_text(done.stderr)
    assert 'the set-up line "(exit 3)" ended with code 3' in failure_note(SweepFolder(log.parent), log)


@pytest.mark.parametrize(
    ("overrides", "amiss"),
    [
        (["launcher=slurm"], "the job reserved GPUs"),
        (["launcher=slurm", "launcher.gpu_request=none"], "launcher.gpu_request=none leaves GPUs"),
        (["launcher=slurm", "device=cpu"], None),
        (["launcher=slurm", "device=cpu", "launcher.gpu_request=none"], None),
        (["launcher=local"], None),
    ],
)
def test_a_cpu_is_amiss_only_where_slurm_was_to_give_gpus(overrides, amiss):
    said = machine.unseen_gpus(plan(*overrides).points[0].config)
    assert said.startswith(amiss) if amiss else said is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), {"requeue"}),
        (("+launcher.sbatch.no_requeue=true",), {"no-requeue"}),
        (("+launcher.sbatch.no_requeue=false",), {"requeue"}),
        (("+launcher.sbatch.requeue=false",), set()),
        (("launcher.max_requeues=0",), set()),
    ],
)
def test_a_job_may_be_requeued_unless_the_user_says_otherwise(dry_run, overrides, expected):
    (options,) = dry_run(*overrides)
    assert options.keys() & {"requeue", "no-requeue"} == expected


def test_points_are_packed_within_the_time_limit_and_the_array_size(dry_run, tmp_path):
    scripts = dry_run(
        "workload.tag=range(14)", "timeout=180", "launcher.time=10", "launcher.max_array_size=4"
    )
    assert [options.get("array") for options in scripts] == ["0-3%4", None]
    assert [list(map(len, job.tasks)) for job in SweepFolder(tmp_path / "sweep").jobs()] == [
        [3, 3, 3, 3],
        [2],
    ]


@pytest.fixture(scope="module")
def many_jobs():
    overrides = (*SLURM[2:], "degree=1,2,4", "workload.tag=range(5)")
    return jobs.group(plan(*overrides, config_dir=FAULTY[1]).points, isolate=True)


@given(size=st.integers(1, 6), cap=st.integers(1, 16))
def test_no_more_jobs_than_the_cap_can_run(many_jobs, size, cap):
    arranged = arrays.arrange(many_jobs, size, cap)
    assert [job for array in arranged for job in array.jobs] == many_jobs
    assert all(array.at_once <= len(array.jobs) <= size for array in arranged)
    chains = Counter(array.chain for array in arranged if array.chain is not None)
    assert len(chains) + sum(array.at_once for array in arranged if array.chain is None) == min(cap, 15)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(90, 90), ("1:30", 2), ("01:30:00", 90), ("1-2", 1560), ("1-2:3", 1563), ("0-0:0:1", 1)],
)
def test_time_limits_are_read_as_sbatch_reads_them(limit, expected):
    assert minutes(limit) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("launcher.time=soon",), "launcher.time=soon is not a time limit"),
        (("+launcher.sbatch.gres=gpu:h100:2",), "launcher.gpu_type"),
        (("+launcher.sbatch.gres='nvme:1,gpu'",), "launcher.gpu_type"),
        (("launcher.gpus_per_node=0",), "launcher.gpus_per_node=0 is out of range"),
        (("launcher.gpu_request=all",), "is not one of: gres"),
        (("launcher.mem=1G", "launcher.mem_per_cpu=1G"), "exclude each other"),
        (("launcher.mem=lots",), "launcher.mem=lots is not a size"),
        (("+launcher.sbatch.nodes=2",), "use launcher.gpus_per_node"),
        (("launcher.account='a\necho b'",), "on one line"),
        (("launcher.detach=true,false",), "belongs to the whole sweep"),
        (("launcher.partiton=gpu",), "did you mean launcher.partition"),
        ((), "scontrol is not on this machine's PATH"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, capsys, overrides, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["-m", *SLURM, *overrides, f"out={tmp_path}/sweep"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_only_the_way_to_slurm_is_inherited(monkeypatch):
    dropped = {"SLURM_JOB_ID": "77", "TMPDIR": "/scratch/77", "SLURM_CPU_BIND": "0x1", "PMIX_RANK": "0"}
    kept = {"SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "mine", "NCCL_DEBUG": "INFO"}
    for name, value in (dropped | kept).items():
        monkeypatch.setenv(name, value)
    env = client.environment(keep=["SBATCH_ACCOUNT"])
    assert env.items() >= kept.items() and not env.keys() & dropped.keys()
