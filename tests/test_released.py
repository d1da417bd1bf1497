"""What was written against the first release, or by it, still works.

That release made everything in `fixtures/release-0.1` but `my_code.py`, which it ran. Never make them anew.
"""

import importlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from safetensors.torch import load_file

import shardsweep
from results.keys import flatten
from results.store.records import Point
from shardsweep_compat.moved import MODULES
from tests.support import ROOT, launcher, plan, rel_error, released_project

RELEASE = ROOT / "tests/fixtures/release-0.1"
NAMES = dict(line.split(":") for line in (RELEASE / "names.txt").read_text().splitlines())


def test_every_module_and_public_name_is_importable():
    missing = []
    for module, names in NAMES.items():
        try:
            found = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if error.name != "triton":  # only torch's GPU builds bring it
                missing.append(module)
        else:
            missing += [f"{module}.{name}" for name in names.split() if not hasattr(found, name)]
    assert missing == []


def test_an_old_name_is_the_very_module_and_may_be_the_first_import():
    assert set(MODULES) <= set(NAMES)
    script = "from results.folder import SweepFolder as a; import results.folder, results.store.folder as new"
    script += "; assert results.folder is new and new.__name__ == 'results.store.folder'"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_functions_still_take_a_config_as_a_plain_dict():
    from workloads.diffusion.grid import token_grid
    from workloads.diffusion.spec import DiffusionSpec

    config = json.loads((RELEASE / "local/plan.json").read_text())["points"][2]["config"]
    config["workload"]["width"] = None
    assert DiffusionSpec.describe(config).steps == 2
    assert type(config["workload"]) is dict and config["workload"]["width"] == 64
    assert token_grid(config=config) == (4, 4)


def test_a_planned_folder_resumes_with_the_users_workload_and_adapter(tmp_path):
    project = released_project(tmp_path)
    done = launcher("resume", project / "local")
    assert done.returncode == 0, done.stdout + done.stderr
    table = shardsweep.load(project / "local")
    assert list(table["status"]) == ["ok"] * 4 and table["checked"].all()
    assert list(table["total"][:2]) == [45, 45] and '"items": 10' in table["seen"][0]
    ours, theirs = (
        load_file(project / "local" / table["output"][3]),
        load_file(RELEASE / "expected_output.safetensors"),
    )
    assert rel_error(ours["output"], theirs["output"]) < 1e-4


def test_a_planned_forecast_resumes(tmp_path):
    folder = released_project(tmp_path) / "forecast"
    assert "Forecast verdict" in launcher("resume", folder).stdout
    assert shardsweep.load(folder)["forecast_latency_s"][0] > 0


@pytest.mark.parametrize("name", ["diffusion", "attention", "audio_train", "probe"])
@pytest.mark.parametrize("backend", ["local", "forecast"])
def test_declared_keys_behave_as_those_of_an_old_plan(name, backend):
    point = plan(f"workload={name}", f"launcher={backend}").points[0]
    old = Point(point.id, point.config, point.labels)

    later = "parallel.vae", "workload.vae_tile", "workload.prompts", "workload.prompt_list"
    later += "model.pipeline", "parallel.shard_weights", "quantize"
    names = [key for key in flatten(point.config) if key not in later and not key.startswith("cache.")]

    def behaviour(one):
        keys = [one.key(key) for key in names]
        uses = [
            (key.competes, key.match, key.per_job, key.affects_forecast, key.checked_apart) for key in keys
        ]
        return dict(zip(names, uses, strict=True)), replace(one.traits, keys={})

    assert behaviour(point) == behaviour(old)
