"""What a user who comes back to a sweep can find out about it."""

import json
import subprocess
from dataclasses import replace

import pytest

from launcher.cli import main
from results.store.folder import SweepFolder
from results.store.plan_file import write_plan
from results.store.records import JobKind
from tests.results.made_up import MadeUp

FAILED = "01-ulysses2"


@pytest.fixture
def sweep(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "degree=1,2,4")
    job = sweep.folder.new_job(JobKind.LOCAL, [[sweep.finish("single", 1.0), FAILED]])
    sweep.fail("ulysses2", "failed", "rank 1: ValueError: boom", log="first\n\x1b[31mthe cause\x1b[0m\n")
    sweep.folder.log(FAILED, 0).write_bytes(b"a peer \xff\n")
    sweep.folder.job_log(job).write_text("the runner\n")
    return sweep


@pytest.fixture
def run(sweep, capsys):
    def verb(name, *args):
        return main([name, str(sweep.path), *args]), "".join(capsys.readouterr())

    return verb


def test_logs_start_with_the_rank_that_failed(sweep, run):
    status, out = run("logs", FAILED)
    lines = [line for line in out.splitlines() if line and not line.startswith("==>")]
    assert (status, lines) == (0, ["first", "the cause", "a peer \ufffd", "the runner"])
    assert out.startswith(f"==> {sweep.folder.log(FAILED, 1)} <==")
    assert run("logs", FAILED, "--rank", "1", "--tail", "1")[1].split("\n")[1:] == ["the cause", "", ""]


def test_a_job_that_failed_is_explained_by_its_log_also_after_a_merge(sweep, run, tmp_path, capsys):
    sweep.fail("ulysses4", "failed", "the job's runner ended with code 1; see jobs/001-local/runner.log")
    assert run("logs", "02-ulysses4")[1].split("\n")[1] == "the runner"
    assert main(["merge", str(tmp_path / "merged"), str(sweep.path)]) == 0
    assert f"log: {tmp_path}/merged/sources/1/jobs/001-local/runner.log" in capsys.readouterr().out


def test_logs_mask_a_secret_that_was_written_in_the_clear(sweep, run, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-value-123")
    sweep.folder.log(FAILED, 1).write_text("token s3cr3t-value-123\n")
    assert "token ${SECRET_MY_TOKEN}" in run("logs", FAILED)[1]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["02-ulysses4"], 0, "has no log. Its status is pending."),
        (["ulysses2"], 2, f"did you mean {FAILED}?"),
        ([FAILED, "--rank", "2"], 2, "has no rank 2"),
        ([FAILED, "--tail", "0"], 2, "must be 1 or more"),
    ],
)
def test_logs_say_why_there_is_nothing_to_print(run, args, status, message):
    found, out = run("logs", *args)
    assert found == status and message in out


def test_status_as_json(sweep, run):
    status, out = run("status", "--json")
    answer = json.loads(out)
    assert (status, answer["finished"], answer["active"]) == (1, False, False)
    assert answer["command"] == ["-m", "degree=1,2,4"]
    counts = {name: count for name, count in answer["counts"].items() if count}
    assert counts == {"ok": 1, "failed": 1, "pending": 1}
    assert [point["log"] for point in answer["points"]] == [None, str(sweep.folder.log(FAILED, 1)), None]


def test_the_command_in_status_fits_the_screen_and_can_be_pasted(sweep, run):
    command = ["-m", "workload.prompt='a $HOME, it\\'s `x`'", *(f"+env.A{n}=value" for n in range(12))]
    write_plan(sweep.folder.plan_file, replace(SweepFolder(sweep.path).plan, command=command))
    _, *shown = run("status")[1].partition("\n\n")[0].split("\n")
    assert len(shown) > 1 and max(map(len, shown)) <= 100
    script = "\n".join(['shardsweep() { printf "%s\\n" "$@"; }', *shown])
    assert subprocess.check_output(["bash", "-c", script], text=True).splitlines() == command
