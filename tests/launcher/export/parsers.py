"""Gives commands to an engine's own parser, and writes down what that made of them.

    python parsers.py ENGINE COMMANDS.json RESULTS.json

It is a process of its own, as importing an engine patches torch and diffusers.
"""

import argparse
import importlib.abc
import importlib.machinery
import inspect
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import diffusers.models.transformers  # noqa: F401  (before it could take a stand-in for the real thing)
import torch


class StandIns(importlib.abc.Loader):
    """For two packages that the engines import, their parsers do not use, and a CPU's torch may lack."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("torchvision", "torchaudio"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


def xdit(argv):
    with patch("torch.version.cuda", torch.version.cuda or "12.8"):  # it reads this as it is imported
        from xfuser import cli, xFuserArgs
        from xfuser.config import FlexibleArgumentParser
        from xfuser.runner import xFuserModelRunner
    from torch.distributed.run import parse_args

    if argv[0] == "xdit":  # which makes a torchrun command
        with patch("subprocess.Popen") as popen, patch("sys.exit"), patch("signal.signal"):
            cli.main(argv[1:])
        argv = popen.call_args.args[0][2:]
    launch = parse_args(argv[1:])
    runner = launch.training_script == "xfuser.runner"
    add = xFuserArgs.add_runner_args if runner else xFuserArgs.add_cli_args
    parsed = vars(add(FlexibleArgumentParser()).parse_args(launch.training_script_args))
    if runner:  # a model refuses the degrees that it lacks
        model = xFuserModelRunner._select_model(None, parsed["model"], xFuserArgs.from_runner_args(parsed))
        parsed = model.preprocess_args(parsed)
    return parsed | {"ranks": int(launch.nnodes.split(":")[0]) * int(launch.nproc_per_node)}


def sglang(argv):
    from sglang.multimodal_gen.runtime.entrypoints.cli import generate
    from sglang.multimodal_gen.runtime.platforms import current_platform

    parser = generate.add_multimodal_gen_generate_args(argparse.ArgumentParser())
    args, unknown = parser.parse_known_args(argv[2:])
    # On a CPU it would refuse a ring, and count the ranks in another way.
    with patch.object(type(current_platform), "is_cpu", lambda *_: False):
        server = generate.ServerArgs.from_cli_args(args, unknown, argv=argv[2:])
    kind = generate._resolve_cli_sampling_params_cls(server)
    sampling = kind(**kind.get_cli_args(args))
    config = vars(server.pipeline_config) | {"pipeline_config": type(server.pipeline_config).__name__}
    return vars(server) | config | vars(sampling)


def vllm_omni(argv):
    if argv[0] == "curl":
        return request(argv)
    from vllm_omni.config.config_factory import StageConfigFactory
    from vllm_omni.entrypoints.cli import serve

    serve._ensure_vllm_platform()
    parser, [command] = serve.TrackingArgumentParser(), serve.cmd_init()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(argv[1:])
    command.validate(args)
    [stage] = StageConfigFactory.create_default_diffusion(args.get_explicit_kwargs_dict())
    return stage["engine_args"] | stage["engine_args"]["parallel_config"] | {"model": args.model_tag}


def request(argv):
    from vllm_omni.entrypoints.openai import api_server

    path = "/" + argv[2].split("/", 3)[3]
    assert any(route.path == path and "POST" in route.methods for route in api_server.router.routes), path
    if "--data-raw" in argv:
        fields, kind = json.loads(argv[-1]), api_server.ImageGenerationRequest
    else:
        fields, kind = dict(one.split("=", 1) for one in argv[6::2]), api_server.VideoGenerationRequest
        assert fields.keys() <= inspect.signature(api_server._parse_video_form).parameters.keys()
    assert fields.keys() <= kind.model_fields.keys()
    return kind(**fields).model_dump() | {"seconds_allowed": api_server.VIDEO_SYNC_TIMEOUT_S}


def outcome(parse, argv):
    try:
        return {str(name): value for name, value in parse(argv).items()}
    except ValueError as error:
        return {"refused": str(error)}


if __name__ == "__main__":
    sys.meta_path.append(StandIns())
    engine, commands, results = sys.argv[1:]
    parse = {"xdit": xdit, "sglang": sglang, "vllm-omni": vllm_omni}[engine]
    parsed = [outcome(parse, argv) for argv in json.loads(Path(commands).read_text())]
    Path(results).write_text(json.dumps(parsed, default=str, skipkeys=True))
