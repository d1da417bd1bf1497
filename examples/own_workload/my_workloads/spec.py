from typing import Annotated

from results.store.traits import Rate
from workloads.config import METHOD
from workloads.spec import WorkloadSpec


class MLPSpec(WorkloadSpec):
    kernel: Annotated[str, METHOD] = "a"  # its values compete in one verdict

    RATE = Rate("rows_per_s", "rows/s", "Rows per second")
