"""What `quantize` means for a point's checks. No torch."""

from dataclasses import replace

from workloads.spec import Task

# Each saved tensor once more, with the rounded weights but no rounded activations. docs/lossy.md says why.
UNROUNDED = {"first_step": "unrounded_step", "output": "unrounded_output"}
UNROUNDED_STEPS = 4  # enough to meet a second transformer, and by default a cache's first skip
_FP8_PASS = 0.15


def checked(work: Task, names: tuple[str, ...]) -> Task:
    """The work under FP8. The unrounded twins of the tensors with these `names` take over their checks."""
    twins = {UNROUNDED[name]: work.tolerances[name] for name in names}
    tolerances = dict.fromkeys(work.tolerances) | {"first_step": _FP8_PASS} | twins
    always_exact = (*work.always_exact, *(UNROUNDED[name] for name in work.always_exact))
    return replace(work, tolerances=tolerances, always_exact=always_exact)
