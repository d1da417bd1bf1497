"""A model is an adapter and a YAML file. Nothing else names it, and nothing else is needed to add one."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launcher.export.rows import export, row
from tests.support import ROOT, launcher, plan, run_sweep, source_files
from workloads.diffusion import catalog
from workloads.spec import BadInput

NEW = Path(__file__).parent / "new_model"
DEPLOY = """
import shardsweep, torch
from tests.workloads.deploy.built import fresh, generate

ours = generate(shardsweep.parallelize(fresh("longcat"), cache={"name": "interval", "interval": 1}))
torch.testing.assert_close(ours, generate(fresh("longcat")), rtol=1e-4, atol=1e-4)
"""


def words_of_code(file):
    """Every identifier and string of a module but its docstrings."""
    tree = ast.parse(file.read_text())
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    nodes = (node for node in ast.walk(tree) if node not in docstrings)
    return {value for node in nodes for _, value in ast.iter_fields(node) if isinstance(value, str)}


def test_a_model_is_named_only_by_its_adapter():
    models = catalog.full_size_models()
    classes = [name for model in models for name in (*model.pipelines, model.transformer["_class_name"])]
    families = {re.match(r"[a-z]{3,}|\w+", model.name)[0] for model in models}
    families |= {re.match(r"(.+)(Pipeline|Transformer)", name)[1] for name in classes}
    families = {name for name in families if name.lower() != "dit"} | set(classes)  # also a common noun
    named = re.compile(rf"(?:(?<![a-zA-Z])|(?=[A-Z]))(?i:{'|'.join(families)})(?![a-z]|[A-Z]{{2}}_)")
    assert all(map(named.search, ["AutoencoderKLQwenImage", "WanPipeline", "flux2", "SD3", "ZImage"]))
    adapters = {ROOT / f"{model.adapter.rpartition('.')[0].replace('.', '/')}.py" for model in models}
    files = [file for file in source_files() if file not in adapters and "benchmarks" not in file.parts]
    found = {(str(file), word) for file in files for word in words_of_code(file) if named.search(word)}
    assert not found


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of shardsweep with two more files."""
    folder = tmp_path_factory.mktemp("project")
    for package in ("conf", "launcher", "parallel", "results", "shardsweep", "workloads"):
        shutil.copytree(ROOT / package, folder / package)
    (folder / "tests").symlink_to(ROOT / "tests")
    shutil.copy(NEW / "longcat.py", folder / "workloads/diffusion/models")
    shutil.copy(NEW / "longcat.yaml", folder / "conf/model")
    return folder


@pytest.mark.long
def test_with_two_files_a_model_is_swept_and_exported(project):
    sweep = run_sweep(
        project, "-m", "model=longcat", "parallel=ulysses,cfg", "degree=2", "device=cpu", cwd=project
    )
    assert list(sweep.table["status"]) == ["ok"] * 3 and not sweep.table.filter(like="facts").size
    split, halved = (sweep.row(parallel=name)["point"] for name in ("ulysses", "cfg"))
    program, command, halving = (
        launcher("export", sweep.path, point, "--to", to, cwd=project)
        for point, to in [(split, "python"), (split, "sglang"), (halved, "python")]
    )
    assert (
        "meituan-longcat/LongCat-Image" in program.stdout and "enable_prompt_rewrite=False" in program.stdout
    )
    assert "--model-id LongCat-Image" in command.stdout
    assert "cfg=2" in halving.stdout


@pytest.mark.long
def test_with_two_files_a_model_is_verified_and_deployed(project):
    verified = launcher("verify", "model=longcat", "device=cpu", cwd=project)
    assert verified.returncode == 0, verified.stdout + verified.stderr
    subprocess.run([sys.executable, "-c", DEPLOY], cwd=project, check=True, timeout=300)


def test_a_built_in_models_point_stores_no_facts():
    for name in catalog.shipped_models():
        assert plan(f"model={name}").points[0].config["model"]["facts"] is None, name


def test_a_users_facts_are_stored_and_exported(tmp_path):
    done = export(*row(tmp_path, "model=flux", "model.facts.engines.sglang.known_as=Mine"), "sglang")
    assert "--model-id Mine" in done.text


def test_a_misspelt_fact_is_refused():
    with pytest.raises(BadInput, match=r"model.facts of flux: .* unknown field `batches`"):
        plan("model=flux", "+model.facts.batches=true")
