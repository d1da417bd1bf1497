"""A layout's process groups."""

from functools import cache

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from parallel.comm import Group, Traffic
from parallel.layout import Layout

# Slowest-varying first, as in xDiT: the axes that talk most get neighbouring ranks.
ORDER = ("data", "fsdp", "cfg", "pipefusion", "patch", "ring", "ulysses", "tensor")


@cache
def _device_mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """Layouts of one shape share their groups: making an NCCL communicator takes seconds."""
    return init_device_mesh(device_type, shape)


class Mesh:
    """One `Group` an axis, all counted in one `Traffic`. Every rank must build it at the same time."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout = layout.canonical()
        self.traffic = Traffic()
        used = [axis for axis in ORDER if axis in layout.degrees]
        shape = tuple(layout.degrees[axis] for axis in used)
        groups = {axis: _device_mesh(device_type, shape).get_group(dim) for dim, axis in enumerate(used)}

        def group(axis: str) -> Group:
            return Group(self.traffic, groups.get(axis))

        self.ulysses, self.ring, self.tensor = group("ulysses"), group("ring"), group("tensor")
        self.patch, self.pipefusion = group("patch"), group("pipefusion")
        self.cfg, self.data, self.fsdp = group("cfg"), group("data"), group("fsdp")
