"""This module declares the keys of `launcher=forecast`. It imports no torch."""

from typing import Any

from results.store.traits import Key, Kind
from workloads.config import LauncherSpec, PointConfig
from workloads.spec import BadInput, WorkloadSpec, require_at_least


class ForecastSchema(LauncherSpec):
    name: str = "forecast"
    link: str | None = None
    """The link within a node: a profile's name, or a probe's folder. Null measures this machine."""
    network: str | None = None
    """The link between nodes. Null takes what the probe measured, or else a profile that suits `link`."""
    gpus_per_node: int | None = None
    """The most ranks on a node. Null takes the number from a probe that crossed nodes, or else 8."""
    card_gib: float | None = None
    """The GPU memory that a rank must fit in, in GiB. Null takes this device's memory."""
    headroom_gib: float | None = None
    """The GiB to leave free for the CUDA context, NCCL and fragmentation. Null estimates them."""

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
