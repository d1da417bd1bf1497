"""The built-in workloads, by the name that `workload=` takes."""

from workloads.attention.spec import AttentionSpec
from workloads.audio_train.spec import AudioTrainSpec
from workloads.diffusion.spec import DiffusionSpec
from workloads.generate.spec import GenerateSpec
from workloads.probe.spec import ProbeSpec
from workloads.script.spec import ScriptSpec
from workloads.spec import WorkloadSpec

SPECS: dict[str, type[WorkloadSpec]] = {
    "diffusion": DiffusionSpec,
    "audio_train": AudioTrainSpec,
    "attention": AttentionSpec,
    "generate": GenerateSpec,
    "probe": ProbeSpec,
    "script": ScriptSpec,
}


def spec_for(name: str | None) -> type[WorkloadSpec]:
    return SPECS.get(name or "", WorkloadSpec)
