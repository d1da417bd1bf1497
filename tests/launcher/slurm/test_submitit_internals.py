"""The parts of submitit that are not its public API. If one of these fails, submitit has changed."""

import inspect
import re

import pytest
from submitit.slurm import slurm

from launcher.slurm import submitit_internals
from tests.support import ROOT

ADVICE = "launcher/slurm/submitit_internals.py must follow"
OPTIONS = {"nodes": 2, "time": 30, "output": "/logs/a b.log", "job-name": "ours"}


@pytest.mark.parametrize(
    "name",
    [
        "_make_sbatch_string",
        "_parse_node_list",
        "SlurmInfoWatcher.read_info",
        *(f"SlurmJobEnvironment.{name}" for name in ("job_id", "raw_job_id", "global_rank", "hostnames")),
    ],
)
def test_a_name_is_where_we_look_for_it(name):
    owner = slurm
    for part in name.split("."):
        assert hasattr(owner, part), f"submitit.slurm.slurm.{name} has moved; {ADVICE}"
        owner = getattr(owner, part)


def test_the_script_writer_takes_our_arguments():
    ours = {"command", "folder", "wckey", "setup", "stderr_to_stdout", "use_srun", "additional_parameters"}
    lost = ours - inspect.signature(slurm._make_sbatch_string).parameters.keys()
    assert not lost, f"_make_sbatch_string no longer takes {lost}; {ADVICE}"


@pytest.mark.parametrize(
    ("more", "line"), [({"hold": True}, "--hold"), ({"signal": "TERM@5"}, "--signal=TERM@5")]
)
def test_a_script_has_our_options_and_commands_and_no_others(more, line):
    lines = submitit_internals.sbatch_script(OPTIONS | more, ["first", "second", "last"]).splitlines()
    options = {line.removeprefix("#SBATCH ") for line in lines if line.startswith("#SBATCH ")}
    expected = {"--nodes=2", "--time=30", "--output='/logs/a b.log'", "--job-name=ours", "--open-mode=append"}
    assert options == {*expected, line}, ADVICE
    commands = [line for line in lines if line and not line.startswith(("#", "export SUBMITIT_"))]
    assert (lines[0], commands) == ("#!/bin/bash", ["first", "second", "last"]), ADVICE


def test_a_task_knows_its_place(monkeypatch):
    variables = {"JOB_ID": "14", "ARRAY_JOB_ID": "12", "ARRAY_TASK_ID": "1", "PROCID": "2"}
    for name, value in (variables | {"JOB_NODELIST": "gpu[09-10],big"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    expected = submitit_internals.TaskPlace("12_1", "14", 2, ["gpu09", "gpu10", "big"])
    assert submitit_internals.task_place() == expected, ADVICE
    assert submitit_internals.hostnames("n[1,3-4]") == ["n1", "n3", "n4"], ADVICE


def test_accounts_have_a_row_for_each_job_of_an_array():
    found = submitit_internals.accounts("JobID|State\n7_0|FAILED\n7_[1-2%2]|CANCELLED by 0\n")
    states = {job: row["State"] for job, row in found.items()}
    assert states == {"7_0": "FAILED", "7_1": "CANCELLED by 0", "7_2": "CANCELLED by 0"}, ADVICE


def test_one_module_imports_submitit():
    files = (
        file for package in ("launcher", "results", "workloads") for file in ROOT.glob(f"{package}/**/*.py")
    )
    importers = [
        file.name for file in files if re.search(r"^\s*(from|import) submitit\b", file.read_text(), re.M)
    ]
    assert importers == ["submitit_internals.py"]
