"""Whatever call of `parallelize` is exported, `parallelize` takes for the model that the program loads."""

import ast

import diffusers
import pytest
import torch

from tests.launcher.export.rows import export, row
from tests.results.made_up import MadeUp
from workloads.deploy import parallelize as deploy
from workloads.deploy.peers import Peers
from workloads.diffusion import catalog


def arguments_of(program):
    calls = (node for node in ast.walk(ast.parse(program)) if isinstance(node, ast.Call))
    [call] = (call for call in calls if ast.unparse(call.func) == "shardsweep.parallelize")
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


@pytest.mark.parametrize("model", catalog.full_size_models(), ids=lambda model: model.name)
def test_parallelize_takes_every_exported_layout(model, tmp_path):
    guided = ["model.pipeline.is_distilled=false"] if model.name == "flux2_klein" else []
    grid = f"model={model.name}", *guided, "parallel=all", "n_gpus=2", "parallel.fsdp=false,true"
    sweep = MadeUp(tmp_path / "sweep", *grid, "workload.batch_size=2")
    config = sweep.points[0].config["model"]["transformer"]
    with torch.device("meta"):
        net = getattr(diffusers, config["_class_name"]).from_config(config)
    exported = []
    for point in (point for point in sweep.points if not point.skipped):
        if (done := export(sweep.path, point.id, "python")).status == 0:
            given = arguments_of(done.text)
            asked = deploy.Options(compile=given.pop("compile")).settled()
            layout = deploy._layout({"fsdp": False} | given, point.n_gpus)
            deploy._check(net, layout, Peers(1), asked)
            exported.append(layout.strategy)
    assert {"ulysses", "ring", "tensor"} <= set(exported)
    assert ("cfg" in exported) == (model.name not in ("flux", "flux_schnell", "flux2", "hunyuan_video"))


def test_a_users_adapter_is_deployed(tmp_path):
    done = export(*row(tmp_path, "model=flux", "parallel.ring=2", model__adapter="my.models.Mine"), "python")
    assert "from my.models import Mine as Adapter" in done.text and "adapter=Adapter" in done.text
    assert "Not carried" not in done.said


def test_an_adapter_that_a_rank_found_undeployable_is_refused(tmp_path):
    sweep = MadeUp(tmp_path / "sweep", "model=flux")
    point = sweep.finish("single", 1.0, columns={"adapter_refusal": "Mine.__init__ would not run"})
    done = export(sweep.path, point, "python")
    assert done.status == 2 and "Mine.__init__ would not run" in done.error
    assert export(sweep.path, point, "sglang").status == 0
