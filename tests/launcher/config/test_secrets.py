"""Secrets reach the ranks, and no file or screen."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

import shardsweep
from launcher.cli import main
from results.store.secrets import Secrets, is_secret
from tests.support import ROOT, launcher

FIRST, SECOND, EXPORTED = "first-s3cr3t", "second-s3cr3t", "exported s3cr3t'$x"
SCRIPT = """
import hashlib, os, sys
seen = " ".join([os.environ["HF_TOKEN"], *sys.argv[1:]])
print("digest", hashlib.sha256(seen.encode()).hexdigest(), "of", seen)
if os.environ["HF_TOKEN"].startswith("second"):
    raise ValueError(seen)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """The launcher passes secrets on through its environment."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not is_secret(k)})


def leaks(folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()]


@pytest.mark.long
def test_a_secret_reaches_the_ranks_and_resume_takes_it_from_the_environment(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    out, args = tmp_path / "out", ["workload=script", f"workload.path={tmp_path / 'script.py'}", "device=cpu"]
    args += [f"+env.HF_TOKEN={FIRST},{SECOND}", "workload.args=['-k${oc.env:MY_API_KEY}']"]
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\necho $SECRET_HF_TOKEN\nexec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    args += [f"launcher.python={python}"]
    args += [r"+workload.patterns={digest:'digest (\w+)',echo:'of (.*)'}"]
    ran = [launcher("-m", *args, f"out={out}", env=os.environ | {"MY_API_KEY": EXPORTED})]
    table = shardsweep.load(out)
    assert table["digest"][0] == hashlib.sha256(f"{FIRST} -k{EXPORTED}".encode()).hexdigest()
    assert list(table["env.HF_TOKEN"]) == ["${SECRET_HF_TOKEN}", "${SECRET_HF_TOKEN_2}"]
    assert table["reason"][1].endswith("ValueError: ${SECRET_HF_TOKEN_2} -k${SECRET_MY_API_KEY}")

    ran += [launcher("report", out), launcher("resume", out, "--retry-failed", env=os.environ)]
    assert ran[-1].returncode == 2 and ran[-1].stderr.endswith("export HF_TOKEN_2\n")
    again = {"HF_TOKEN_2": "new-s3cr3t", "MY_API_KEY": "s3cr3t"}
    ran += [launcher("resume", out, "--retry-failed", env=os.environ | again)]
    assert shardsweep.load(out)["digest"][1] == hashlib.sha256(b"new-s3cr3t -ks3cr3t").hexdigest()
    assert leaks(out) == [] and not any("s3cr3t" in done.stdout + done.stderr for done in ran)


def test_an_sbatch_script_leaves_secrets_to_the_shell(tmp_path, capsys):
    lines = f"\"export DB_PASSWORD='{FIRST}'\",\"echo 'A_TOKEN={FIRST}'\""
    setup = f"launcher.setup=[{lines},'true & wait','srun() {{ echo $DB_PASSWORD $* >&3; }}']"
    args = [setup, f"launcher.srun_args=['--export=ALL,HF_TOKEN={SECOND}']", f"out={tmp_path}"]
    assert main(["launcher=slurm", "dry_run=true", *args]) == 0
    assert leaks(tmp_path) == [] and "s3cr3t" not in capsys.readouterr().out
    (script,) = tmp_path.glob("jobs/*/sbatch.sh")
    env = os.environ | {"PATH": str(tmp_path)}  # so no Slurm is asked
    command = [shutil.which("bash"), "-c", '. "$0" 3>&2', script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.stdout.startswith("A_TOKEN=***\n") and "s3cr3t" not in done.stdout
    assert done.stderr.startswith(FIRST) and f" --export=ALL,HF_TOKEN={SECOND} " in done.stderr


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["--cfg", "job", f"+env.HF_TOKEN={FIRST}"], 0),
        ([f"+env.HF_TOKEN={FIRST},{SECOND}"], 2),  # without -m
        ([f"+env.HF_TOKEN={FIRST}(", "dry_run=true"], 2),
        ([f'+env.DB_PASSWORD=a"{FIRST}'], 2),
        ([f"+env.DB_PASSWORD=${FIRST}!"], 2),
        ([f"+env.DB_PASSWORD=a {FIRST},b {SECOND}"], 2),
        (["-m", f"+env.DB_PASSWORD=a {FIRST},b {SECOND}", "dry_run=true"], 0),
        ([f"+env.DB_PASSWORD=a {FIRST}", "+env.DB_PASSWORD=other", "dry_run=true"], 0),
        (["launcher=slurm", f"launcher.setup=['hf auth login --token {FIRST}']", "dry_run=true"], 0),
        (["launcher=slurm", f"launcher.setup=['export DB_PASSWORD=\"a {FIRST}\"']", "dry_run=true"], 0),
        (
            [
                "workload=script",
                f"workload.path={__file__}",
                "workload.args=['--token=a;s3cr3t']",
                "dry_run=true",
            ],
            0,
        ),
        (["launcher=slurm", f"+launcher.sbatch.export='HF_TOKEN={FIRST}'", "dry_run=true"], 2),
    ],
)
def test_no_message_repeats_a_secret(args, status, capsys, tmp_path):
    assert main([*args, f"out={tmp_path}"]) == status
    assert "s3cr3t" not in "".join(capsys.readouterr()) and leaks(tmp_path) == []


@pytest.mark.parametrize(
    "line",
    [
        "export A_TOKEN=abcdef; printenv A_TOKEN",
        "export A_TOKEN=abcdef&&printenv A_TOKEN",
        'export A_TOKEN="abc def-$HOME"; printenv A_TOKEN',
        "export A_CREDENTIALS=~/key.json; printenv A_CREDENTIALS",
        "echo --token abcdef|tr a b",
    ],
)
def test_a_set_up_line_does_the_same_with_its_secret_hidden(line):
    secrets = Secrets({})
    hidden = secrets.hide(line)
    env = {"HOME": "/home/ada", "PATH": os.defpath} | secrets.values
    before, after = (subprocess.check_output(["bash", "-c", one], env=env) for one in (line, hidden))
    assert before == after and "abc" not in hidden


def test_a_password_that_is_a_plain_word_leaves_names_alone(tmp_path):
    args = ["+env.DB_PASSWORD=diffusion", "+env.LOGIN=me/${env.DB_PASSWORD}", "dry_run=true"]
    assert main([*args, f"out={tmp_path}"]) == 0
    config = json.loads((tmp_path / "plan.json").read_text())["points"][0]["config"]
    assert config["workload"]["name"] == "diffusion" and "diffusion" not in str(config["env"])


def test_what_is_made_from_an_older_folder_masks_them(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "sweep")
    plan = json.loads((folder / "plan.json").read_text())
    plan["command"].append(f"+env.HF_TOKEN={FIRST}")
    for point in plan["points"]:
        point["config"]["env"]["HF_TOKEN"] = point["labels"]["env.HF_TOKEN"] = FIRST
    (folder / "plan.json").write_text(json.dumps(plan))
    failed = folder / "points" / plan["points"][-1]["id"]
    (failed / "rank0.log").write_text(f"401 for {FIRST}")
    (failed / "ending.json").write_text(json.dumps({"format": 1, "status": "failed", "reason": FIRST}))
    assert main(["report", str(folder)]) == 0
    assert sorted(leaks(folder)) == ["ending.json", "plan.json", "rank0.log"]
    assert "401 for ${SECRET_HF_TOKEN}" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("data", "hidden"),
    [
        ({"WANDB_API_KEY": "x"}, True),
        (["--token", "x"], True),
        (["--api-key=x"], True),
        ("see hf_" + "a" * 34, True),
        ({"HTTPS_PROXY": "http://me:x@proxy:80"}, True),
        (
            {"TOKENIZERS_PARALLELISM": "false", "MAX_TOKENS": "5", "NCCL_IB_PKEY": "1", "pad_token": "x"},
            False,
        ),
        ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "args": ["--use_auth_token=True"]}, False),
        (["--use-auth-token", "--sort-key=x", "export HF_TOKEN=$(cat file)", "http://host:80/a@b"], False),
    ],
)
def test_what_counts_as_a_secret(data, hidden):
    secrets = Secrets({})
    assert (secrets.hide(data) != data) == hidden
    assert secrets.reveal(secrets.hide(data)) == data


def test_a_password_of_digits_is_not_printed(capsys):
    assert main(["--cfg", "job", "+env.DB_PASSWORD=9876543"]) == 0
    assert "9876543" not in capsys.readouterr().out


def test_the_stored_command_still_sweeps_each_secret(tmp_path):
    assert main(["-m", f"+env.HF_TOKEN={FIRST},{SECOND}", "dry_run=true", f"out={tmp_path}"]) == 0
    command = json.loads((tmp_path / "plan.json").read_text())["command"]
    assert "+env.HF_TOKEN=${oc.env:HF_TOKEN},${oc.env:HF_TOKEN_2}" in command
