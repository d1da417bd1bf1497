"""A user's class or function is tried before a dry run ends, or a job is queued."""

import sys

import pytest

from launcher.cli import main

MODULES = {
    "my_module": "class Fine: ...",
    "my_typo": "class Fine(",
    "my_gpu": "raise RuntimeError('Found no NVIDIA driver')",
    "elsewhere/my_other": "class Fine: ...",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    for name, source in MODULES.items():
        (tmp_path / f"{name}.py").write_text(source)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("model.adapter=my_module.Nope dry_run=true", "has no attribute 'Nope'"),
        ("workload.target=my_typo.Fine dry_run=true", "SyntaxError"),
        ("model.adapter=my_other.Fine launcher=slurm", "No module named 'my_other'"),
        ("workload=attention workload.backend=my_module:nope dry_run=true", "no point can run"),
    ],
)
def test_what_cannot_be_imported_is_refused(overrides, said, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # no Slurm
    assert main(overrides.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and "cannot be imported" in line and not (tmp_path / "sweeps").exists()


@pytest.mark.parametrize(
    ("overrides", "doubted"),
    [
        ("model.adapter=my_other.Fine env.PYTHONPATH=elsewhere", False),
        ("model.adapter=my_gpu.Fine", True),
        ("model.adapter=my_other.Fine launcher=slurm launcher.python=/opt/python", True),
    ],
)
def test_what_may_run_in_the_job_passes(overrides, doubted, capsys):
    assert main([*overrides.split(), "dry_run=true"]) == 0
    assert ("may fail in the job" in capsys.readouterr().out) == doubted
    assert "my_other" not in sys.modules
