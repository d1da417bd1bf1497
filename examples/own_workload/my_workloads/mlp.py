import torch

from shardsweep import Workload


class SplitMLP(Workload):
    def __init__(self, config, rank):
        super().__init__(config, rank)
        width, self.group = config["workload"]["width"], rank.mesh.tensor
        # Every rank starts a point from the same seed.
        self.x, up, down = (torch.randn(3, width, width) / width**0.5).to(rank.device, rank.dtype)
        self.up = up.tensor_split(self.group.size, dim=1)[self.group.rank]
        self.down = down.tensor_split(self.group.size, dim=0)[self.group.rank]

    def run(self):
        self.out = self.group.all_reduce((self.x @ self.up).relu() @ self.down)

    def outputs(self):
        return {"output": self.out}

    def columns(self, latencies):
        return {"rows_per_s": len(self.x) / min(latencies)}
