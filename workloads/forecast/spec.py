"""This module declares the keys of `launcher=forecast`. It imports no torch."""

from typing import Any

from results.store.traits import Key, Kind
from workloads.config import LauncherSpec, PointConfig
from workloads.spec import BadInput, WorkloadSpec, require_at_least


class ForecastSchema(LauncherSpec):
    name: str = "forecast"
    link: str | None = None  # within a node: a profile, or a probe's folder. Null measures this machine
    network: str | None = None  # between nodes. Null chooses one that suits `link`
    gpus_per_node: int | None = None  # null: as in the probe, or 8
    card_gib: float | None = None  # the memory of each GPU. Null is this device's
    headroom_gib: float | None = None  # the memory kept free outside torch's allocator. Null estimates it

    BACKEND = "launcher.backends.forecast.Forecast"
    KEY = Key(Kind.PLACE, affects_forecast=False)  # these keys ask for no resources
    MEASURED = False
    PROGRAM = "workloads.forecast.point.forecast_point"

    @classmethod
    def validate(cls, config: PointConfig[Any]) -> None:
        require_at_least(config, 1, "launcher.gpus_per_node")
        require_at_least(config, 0.001, "launcher.card_gib")
        require_at_least(config, 0, "launcher.headroom_gib")
        if config.profile:
            raise BadInput("profile=true needs real ranks, and launcher=forecast starts none")

    @classmethod
    def why_not(cls, config: PointConfig[Any], spec: type[WorkloadSpec]) -> str | None:
        if not spec.TRACEABLE:
            return f"launcher=forecast takes the diffusion workload only, not {config.workload.name}"
        return None
