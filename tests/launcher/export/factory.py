from tests.workloads.diffusion.models import pipelines


def make(dtype):
    """Its weights are random, and it leaves the seed to its caller."""
    return pipelines.flux(True).to(dtype=dtype)
