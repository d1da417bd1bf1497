"""The private parts of torch that we use are still there. A failure names the one that has moved."""

import ast
import inspect
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import MultiprocessContext
from torch.nn.attention import SDPBackend

from parallel import torch_internals
from tests.support import ROOT, source_files


def test_the_operators():
    q, k, v = torch.randn(3, 1, 2, 16, 8)
    out = torch_internals.ATTENTION["flash_cpu"](q, k, v)[0]
    torch.testing.assert_close(out, F.scaled_dot_product_attention(q, k, v))
    assert SDPBackend(torch_internals.sdpa_choice(q, k, v, False)) == SDPBackend.FLASH_ATTENTION
    x, weight, bias = q[0, 0], k[0, 0, :8], v[0, 0, 0]
    fused = torch_internals.addmm_gelu(bias, x, weight)
    torch.testing.assert_close(fused, F.gelu(x @ weight + bias), atol=1e-2, rtol=0)


def test_the_compilers_settings_and_errors():
    with torch_internals.without_ddp_graph_breaks(), pytest.raises(Exception, match="graph_break") as raised:
        torch.compile(lambda: torch._dynamo.graph_break(), fullgraph=True)()
    assert torch_internals.is_compiler_error(raised.value) and torch_internals.has_compiled()
    torch_internals.set_recompile_limit(4096)  # torch refuses a setting that it does not have


def test_what_tells_that_a_tensor_or_a_module_has_changed():
    x, layer = torch.ones(1), torch.nn.Identity()
    assert torch_internals.version(x) < torch_internals.version(x.add_(1))
    assert torch_internals.is_compiled(torch.compile(layer, backend="eager"))
    assert not torch_internals.is_compiled(layer) and not torch_internals.forward_hooks(layer)
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(lambda *_: None) as hook:
            assert torch_internals.forward_hooks(layer) == [hook.id]
    layer.compile(backend="eager")
    assert torch_internals.is_compiled(layer)


def test_process_groups():
    fake = torch_internals.fake_process_group(1, 4, "cpu")
    assert (fake.rank(), fake.size()) == (1, 4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        (before,) = torch_internals.collectives_started().values()
        dist.all_reduce(torch.ones(1))
        assert list(torch_internals.collectives_started().values()) == [before + 1]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("hook", ["_monitor_workers", "_exit_barrier", "_shutdown"])
def test_the_elastic_agents_hooks(hook):
    assert hasattr(LocalElasticAgent, hook)
    assert "self._pcontext" in inspect.getsource(LocalElasticAgent)
    assert "self._pc " in inspect.getsource(MultiprocessContext)


@pytest.mark.gpu
def test_cuda():
    torch_internals.stall_stream(1)
    torch_internals.free_cublas_workspaces()
    assert torch_internals.built_architectures() == torch.cuda.get_arch_list()


@pytest.mark.parametrize("library", ["torch", "hydra", "submitit"])
def test_no_other_module_reaches_into_a_library(library):
    roots = {"torch": "torch|dist", "hydra": "hydra|omegaconf|OmegaConf", "submitit": "submitit"}[library]
    private = re.compile(rf"({roots})(\.\w+)*\._(?!_)")
    found = [
        f"{file.relative_to(ROOT)}:{node.lineno}"
        for file in source_files()
        if file.name != f"{library}_internals.py"
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute | ast.ImportFrom | ast.Import)
        if private.match(re.sub(r"^(from|import) ", "", ast.unparse(node)).replace(" import ", "."))
    ]
    assert found == []
