"""A twin of the pipeline workload that goes wrong wherever it would call `parallelize`."""

from workloads.pipeline.workload import Pipeline


class Broken(Pipeline):
    def parallelize(self):
        if self.rank.world_size == 1:  # stands for a compiler's fault
            self.pipe.transformer.proj_out.bias.data += 0.05
            return
        super().parallelize()
        ring = self.rank.mesh.ring
        ring.shift = lambda x, rows: _Kept(x)


class _Kept:
    """A block that never left its rank."""

    def __init__(self, block):
        self.block = block

    def wait(self):
        return self.block
