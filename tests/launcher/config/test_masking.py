"""Secrets are masked as they are written, and the report shows only what is known to be harmless."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardsweep
from launcher.cli import main
from results.store import mask_filter
from results.store.masked_log import MaskedLog
from results.store.secrets import Secrets, is_secret
from tests.launcher.config.test_secrets import leaks
from tests.launcher.harness import background, wait_until
from tests.results.made_up import MadeUp
from tests.support import launcher

TOKEN = "exported-s3cr3t-token"
SCRIPT = """
import json, os, sys, time
token, mode = os.environ["HF_TOKEN"], sys.argv[1]
print("logging in with", token, os.environ.get("WANDB_API_KEY"), os.environ["DATABASE_URL"].split(":")[2])
json.dump({"login": token, token: 1}, open(sys.argv[2], "w"))
if mode == "raise":
    raise PermissionError("x" * 350 + f" 401 for {token}")
if mode == "hang":
    print("waiting")
    time.sleep(600)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    kept = {name: value for name, value in os.environ.items() if not is_secret(name)}
    exported = {"HF_TOKEN": TOKEN, "DATABASE_URL": "postgres://ada:db-s3cr3t@localhost/runs"}
    monkeypatch.setattr(os, "environ", kept | exported)


def script(tmp_path, modes):
    (tmp_path / "script.py").write_text(SCRIPT)
    metrics = f"{tmp_path}/${{point}}.json"
    keys = ["workload=script", f"workload.path={tmp_path}/script.py", f"workload.metrics='{metrics}'"]
    keys += [f"+workload.vars.mode={modes}", f"workload.args=['${{workload.vars.mode}}','{metrics}']"]
    return ["-m", *keys, "device=cpu", f"out={tmp_path}/out"]


@pytest.mark.slow
def test_an_exported_token_in_an_error_or_in_metrics_is_in_no_file_and_on_no_screen(tmp_path):
    ran = [launcher(*script(tmp_path, "finish,raise"), env=os.environ)]
    ran.append(launcher("report", tmp_path / "out", env=os.environ))
    table = shardsweep.load(tmp_path / "out")
    assert list(table["status"]) == ["ok", "failed"] and table["login"][0] == "${SECRET_HF_TOKEN}"
    assert table["reason"][1].endswith("401 for ${SECRET_HF_TOKEN}")
    assert leaks(tmp_path / "out") == [] and not any("s3cr3t" in done.stdout + done.stderr for done in ran)


@pytest.mark.slow
def test_no_log_holds_a_secret_at_any_moment(tmp_path):
    log = tmp_path / "out/points/00-single/rank0.log"
    with background(*script(tmp_path, "hang"), "+env.WANDB_API_KEY=typed-s3cr3t", env=os.environ) as sweep:
        wait_until(lambda: sweep.poll() is not None or (log.exists() and "waiting" in log.read_text()))
        assert leaks(tmp_path / "out") == []
        sweep.send_signal(signal.SIGKILL)
    assert "with ${SECRET_HF_TOKEN} ${SECRET_WANDB_API_KEY} ${SECRET_DATABASE_URL}@" in log.read_text()


def test_a_secret_in_pieces_is_masked_and_a_crash_keeps_its_last_words(tmp_path):
    code = f"import os, time\nfor c in '<{TOKEN}> exported': os.write(2, c.encode()); time.sleep(0.002)"
    code += "\nos.kill(os.getpid(), 9)"
    with closing(MaskedLog(tmp_path / "log", Secrets(os.environ))) as log:
        assert subprocess.run([sys.executable, "-c", code], stderr=log.fileno(), cwd=tmp_path).returncode
    assert (tmp_path / "log").read_text() == "<${SECRET_HF_TOKEN}> exported"


@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3), st.text("abc"), st.data())
def test_the_filter_never_cuts_within_a_secret(secrets, text, data):
    read = data.draw(st.integers(0, len(text)))
    cut = mask_filter._safe_cut(text[:read].encode(), [secret.encode() for secret in secrets])
    within = [(secret, start) for secret in secrets for start in range(max(0, cut - len(secret) + 1), cut)]
    assert not any(text.startswith(secret, start) for secret, start in within)


@pytest.mark.parametrize(
    "override",
    [
        "+env.PGPASSWORD=s3cr3t",
        "+env.CACHE=redis://:s3cr3t@host",
        "workload.args=['--hfToken=s3cr3t']",
        "workload.args=[-H,'Authorization: Bearer s3cr3t']",
        "launcher.setup=['curl -H \"X-Api-Key: s3cr3t\" localhost']",
        "launcher.setup=['wandb login s3cr3t']",
        "launcher.setup=['wandb login --relogin --host https://example.org s3cr3t && true']",
        "launcher.setup=['docker login -u ada -p s3cr3t']",
    ],
)
def test_secrets_as_people_type_them(override, tmp_path, capsys):
    keys = ["workload=script", f"workload.path={__file__}", "launcher=slurm", "dry_run=true"]
    assert main([*keys, override, f"out={tmp_path}"]) == 0
    assert "s3cr3t" not in "".join(capsys.readouterr()) and leaks(tmp_path) == []


def test_a_report_shows_no_set_up_line_and_no_unswept_variable(tmp_path):
    keys = ["workload=script", f"workload.path={__file__}", "workload.args=[-k,s3cr3t-1]", "launcher=slurm"]
    keys += ["launcher.setup=['unlock s3cr3t-2'],['unlock s3cr3t-3']", "+env.LICENCE=s3cr3t-4"]
    sweep = MadeUp(tmp_path / "out", *keys, "+env.NCCL_ALGO=Ring,Tree")
    sweep.finish(sweep.points[0].id, 1.0)
    sweep.fail(sweep.points[1].id, "failed", 'the set-up line "unlock s3cr3t-3" ended with code 1')
    sweep.fail(sweep.points[2].id, "failed", "rank 0: no", log=f"LICENCE is s3cr3t-4, or hf_{'s3cr3t' * 6}")
    assert main(["report", str(sweep.path)]) == 0
    page, markdown = ((sweep.path / name).read_text() for name in ("report.html", "report.md"))
    assert "s3cr3t" not in page + markdown
    assert "+env.NCCL_ALGO=Ring,Tree" in page and "LICENCE is (hidden)" in page and "set-up 2" in markdown


def test_a_report_shows_of_a_programs_arguments_only_those_that_vary(tmp_path):
    keys = ["workload=script", f"workload.path={__file__}", "parallel=data", "degree=1,2"]
    keys += ["workload.args=[--key,s3cr3t,--replicas,'${parallel.data}']", "+env.METRIC=tokens_per_s"]
    sweep = MadeUp(tmp_path / "out", *keys, "workload.objective=tokens_per_s:max", "workload.metrics=m.json")
    for point in sweep.points:
        sweep.finish(point.id, 1.0, columns={"tokens_per_s": 123.0})
    assert main(["report", str(sweep.path)]) == 0
    page, markdown = ((sweep.path / name).read_text() for name in ("report.html", "report.md"))
    assert "s3cr3t" not in page + markdown
    assert '"--key", "(hidden)", "--replicas", "2"' in markdown and "tokens_per_s 123" in markdown
