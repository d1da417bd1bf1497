"""This module finds a workload's spec: a built-in one by its name, or a user's by `workload._spec_`."""

from collections.abc import Mapping
from typing import Any

from results.store.records import Point, one_line
from workloads.attention.spec import AttentionSpec
from workloads.audio_train.spec import AudioTrainSpec
from workloads.config import PointConfig
from workloads.diffusion.spec import DiffusionSpec
from workloads.generate.spec import GenerateSpec
from workloads.pipeline.spec import PipelineSpec
from workloads.probe.spec import ProbeSpec
from workloads.script.spec import ScriptSpec
from workloads.spec import BadInput, WorkloadSpec, YamlSpec, locate

SPECS: dict[str, type[WorkloadSpec]] = {
    "diffusion": DiffusionSpec,
    "pipeline": PipelineSpec,
    "audio_train": AudioTrainSpec,
    "attention": AttentionSpec,
    "generate": GenerateSpec,
    "probe": ProbeSpec,
    "script": ScriptSpec,
}


def spec_for(name: str | None) -> type[WorkloadSpec]:
    """Return the built-in spec of this name, or the spec for workloads that YAML alone describes."""
    return SPECS.get(name or "", YamlSpec)


def spec_of(config: Mapping[str, Any]) -> type[WorkloadSpec]:
    """Return the spec class of a config's workload. Raise `BadInput` if `workload._spec_` names none."""
    workload = config["workload"]
    if (path := workload.get("_spec_")) is None:
        return spec_for(workload.get("name"))
    try:
        spec = locate(str(path))
    except Exception as error:  # whatever the user's module raises
        raise BadInput(f"workload._spec_={path} cannot be imported: {one_line(str(error), 200)}") from None
    if not (isinstance(spec, type) and issubclass(spec, WorkloadSpec)):
        raise BadInput(f"workload._spec_={path} is not a subclass of shardsweep.WorkloadSpec")
    return spec


def config_of(point: Point) -> PointConfig[Any]:
    """Return a point's stored config as a typed object."""
    return spec_of(point.config).typed(point.config)
