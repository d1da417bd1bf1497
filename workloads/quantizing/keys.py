"""What `quantize` means for a point's checks. No torch."""

from dataclasses import replace

from workloads.spec import ONE_PASS, Work

# The first step once more, with the rounded weights but no rounded activations. docs/fp8.md says why.
UNROUNDED = "unrounded_step"
_FP8_PASS = 0.15


def checked(work: Work, dtype: str) -> Work:
    """The work, with the checks that hold under FP8."""
    tolerances = dict.fromkeys(work.tolerances) | {"first_step": _FP8_PASS, UNROUNDED: ONE_PASS[dtype]}
    return replace(work, tolerances=tolerances, always_exact=(*work.always_exact, UNROUNDED))
