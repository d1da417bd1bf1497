"""What a rank sets for NCCL and for the compilers, and what it makes of a card that is too old."""

import os
import tempfile
from types import SimpleNamespace

import pytest
import torch

from parallel.comm import Traffic
from workloads.base import Unavailable
from workloads.kernels import choice
from workloads.runtime import compile_cache, nccl

ONE_NODE = {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}


@pytest.mark.parametrize(
    ("env", "registers"),
    [
        (ONE_NODE, None),
        (ONE_NODE | {"WORLD_SIZE": "16"}, "0"),
        (ONE_NODE | {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"}, "0"),
        (ONE_NODE | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}, "0"),
        (ONE_NODE | {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, None),
        (ONE_NODE | {"WORLD_SIZE": "16", "NCCL_GRAPH_REGISTER": "1"}, "1"),
    ],
)
def test_graphs_register_no_buffers_where_that_hangs(env, registers):
    assert (env | nccl.safe_defaults(env)).get("NCCL_GRAPH_REGISTER") == registers


@pytest.mark.skipif(torch.__version__ < (2, 15) or not torch.version.cuda, reason="needs both NCCL backends")
@pytest.mark.parametrize(("env", "backend"), [({}, "legacy"), ({"TORCH_DIST_USE_NCCL2": "1"}, "nccl2")])
def test_the_recorded_backend_is_the_one_that_torch_takes(env, backend, monkeypatch):
    c10d, taken = torch.distributed.distributed_c10d, []
    monkeypatch.setattr(os, "environ", env | nccl.safe_defaults(env))
    monkeypatch.setattr(c10d, "_register_nccl_backend", lambda use_legacy: taken.append(use_legacy))
    c10d._register_builtin_nccl_backend()
    assert nccl.backend(os.environ) == backend and taken == [backend == "legacy"]


def test_compile_caches_are_private_and_not_on_nfs(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(compile_cache.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = tmp_path / f"shardsweep-cache-{os.getuid()}"
    assert compile_cache.defaults({"TORCHINDUCTOR_CACHE_DIR": "mine"}) == {
        "TRITON_CACHE_DIR": f"{folder}/triton"
    }

    folder.chmod(0o777)
    assert str(tmp_path) not in str(compile_cache.defaults({}))
    folder.chmod(0o700)
    mounts.append(SimpleNamespace(mountpoint=str(tmp_path), fstype="nfs4"))
    assert compile_cache.defaults({})["TRITON_CACHE_DIR"] == f"/tmp/{folder.name}/triton"


def test_a_card_without_bfloat16_is_told_to_use_float16(monkeypatch):
    monkeypatch.setattr(
        choice, "usable_backends", lambda _, dtype, __: ["efficient"] * (dtype == torch.float16)
    )
    with pytest.raises(Unavailable, match="use dtype=float16"):
        choice.kernel_on(torch.device("cpu"), torch.bfloat16, Traffic(), "auto", False, 64)


def test_transports_are_those_that_nccl_connected_not_those_that_it_found(tmp_path):
    lines = [
        "NET/Socket : Using [0]eth0:10.0.0.1<0>",
        "Channel 00/02 : 0 1 2 3",
        "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM",
        "Channel 01 : 1[1] -> 2[2] via SHM/direct/direct",
        "Channel 00/0 : 3[3] -> 4[0] [send] via NET/IB/0/GDRDMA",
        "Channel 02/1 : 4[0] -> 3[3] [receive] via NET/AWS Libfabric/1/GDRDMA/Shared",
    ]
    (tmp_path / "log").write_text("".join(f"node0:11:12 [0] NCCL INFO {line}\n" for line in lines))
    assert nccl.transports(tmp_path / "log") == {"P2P", "SHM", "NET/IB", "NET/AWS Libfabric"}
