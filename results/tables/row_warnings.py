"""This module lists the conditions under which the figures of a row may mislead."""

from collections.abc import Callable
from dataclasses import dataclass

from results.columns import Row
from results.tables.rows import RANDOM_WEIGHTS, is_emulated, is_forecast, is_too_large_to_decode
from results.tables.stats import LAG, NOISE

LESS_FOR_THE_VAE = "lower workload.vae_tile, or raise offload"


@dataclass(frozen=True)
class RowWarning:
    """A RowWarning is a condition of a row, with the words for it in each place where it is shown.

    `label`, `of_winner` and `row_name` may refer to a cell of the row, as in `{straggler_rank}`.
    """

    applies: Callable[[Row], object]
    label: str  # in the column `warnings`
    under_table: str  # `{rows}` stands for the names of the competing rows to which it applies
    of_winner: str = ""  # in a verdict, if it applies to the winner
    of_rival: str = ""  # in a verdict, if it applies only to a row that the winner was compared with
    row_name: str = "{point}"


WARNINGS = [
    RowWarning(
        lambda row: row.get("shared"),
        "shared devices",
        "A row marked shared had more ranks than devices, so its time means nothing.",
    ),
    RowWarning(
        is_emulated,
        "emulated",
        "A row marked emulated had no fast kernel for FP8 or sparsity, so it shows quality but not speed.",
    ),
    RowWarning(
        lambda row: row.get("noisy"),
        "noisy",
        f"The timings are noisy, with an interval wider than {NOISE:.0%} of the latency, for {{rows}}.",
    ),
    RowWarning(
        lambda row: row.get("strangers") is True,
        "another process on its GPU",
        "Another process used the GPU, so the times may be too long for {rows}.",
        "Another process used its GPU.",
        "Another process may have slowed a rival.",
    ),
    RowWarning(
        lambda row: row.get("neighbours") is True,
        "beside other jobs",
        "{rows} ran beside other jobs, which share the host's memory, buses and cooling.",
        "It ran beside other jobs.",
        "A rival ran beside other jobs.",
    ),
    RowWarning(
        lambda row: "NET/Socket" in str(row.get("transport")),
        "NCCL over sockets",
        "NCCL went over sockets, not InfiniBand or NVLink, for {rows}. A faster link would change these "
        "times and their order. The ranks' logs say why.",
        "NCCL went over sockets.",
        "NCCL went over sockets for a rival.",
    ),
    RowWarning(
        lambda row: row.get("straggler_rank") is not None,
        "rank {straggler_rank} straggles",
        f"A straggler was over {LAG:.0%} behind the other ranks in every repeat: {{rows}}.",
        "Its rank {straggler_rank} straggles.",
        row_name="rank {straggler_rank} of {point}",
    ),
    RowWarning(
        is_too_large_to_decode,
        "VAE out of memory",
        f"The VAE ran out of memory, so the whole pipeline does not fit for {{rows}}; {LESS_FOR_THE_VAE}.",
        "Its VAE ran out of memory.",
    ),
    RowWarning(
        lambda row: row.get("quality_note") == RANDOM_WEIGHTS and not is_forecast(row),
        "random weights",
        "The weights are random, so PSNR and the errors of lossy rows say nothing about a trained model.",
    ),
]


def warning_labels(row: Row) -> str | None:
    """Return the row's cell in the column `warnings`, or None if no warning applies."""
    labels = [warning.label.format_map(row) for warning in WARNINGS if warning.applies(row)]
    return "; ".join(labels) or None
