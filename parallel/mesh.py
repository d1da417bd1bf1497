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


def shape_of(layout: Layout) -> dict[str, int]:
    """The axes in use. Ranks count through them as the elements of an array of this shape do."""
    return {axis: layout.degrees[axis] for axis in ORDER if axis in layout.degrees}


class Mesh:
    """One `Group` an axis, all counted in one `Traffic`. Every rank must build it at the same time."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout, self.device_type = layout.canonical(), device_type
        self.traffic = Traffic()

        def group(axis: str) -> Group:
            return self._connect(axis) if axis in layout.degrees else Group(self.traffic)

        self.ulysses, self.ring, self.tensor = group("ulysses"), group("ring"), group("tensor")
        self.patch, self.pipefusion = group("patch"), group("pipefusion")
        self.cfg, self.data, self.fsdp = group("cfg"), group("data"), group("fsdp")

    def _connect(self, axis: str) -> Group:
        shape = shape_of(self.layout)
        mesh = _device_mesh(self.device_type, tuple(shape.values()))
        return Group(self.traffic, mesh.get_group(list(shape).index(axis)))
