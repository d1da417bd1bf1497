"""What was written against the first release, or by it, still works.

That release made everything in `fixtures/release-0.1` but `my_code.py`, which it ran. Never make them anew.
"""

from dataclasses import replace

import pytest
from safetensors.torch import load_file

import shardsweep
from results.keys import flatten
from results.store.records import Point
from tests.support import ROOT, launcher, plan, rel_error, released_project

RELEASE = ROOT / "tests/fixtures/release-0.1"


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
    later += "workload.prompt_field", "model.lora_2", "model.lora_scale_2"
    names = [key for key in flatten(point.config) if key not in later and not key.startswith("cache.")]

    def behaviour(one):
        keys = [one.key(key) for key in names]
        uses = [
            (key.competes, key.match, key.per_job, key.affects_forecast, key.checked_apart) for key in keys
        ]
        return dict(zip(names, uses, strict=True)), replace(one.traits, keys={})

    assert behaviour(point) == behaviour(old)
