from typing import Annotated

from shardsweep import METHOD, Rate, WorkloadSpec


class MLPSpec(WorkloadSpec):
    kernel: Annotated[str, METHOD] = "a"  # its values compete in one verdict

    RATE = Rate("rows_per_s", "rows/s", "Rows per second")
