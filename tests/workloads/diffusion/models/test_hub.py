"""Checkpoints by hub id, from a small stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from tests.support import ROOT

COMMIT = "c0ffee00" * 5
WEIGHTS = "transformer/diffusion_pytorch_model"
ONE_FILE = ["style/ink.safetensors", "peft/adapter_model.safetensors", "single/fp8/net.safetensors"]
ONE_FILE += ["styles/a.safetensors", "styles/b.safetensors"]
# By what is typed: where it is pinned, and the files that are downloaded once it is planned.
FETCHED = {
    "model.lora=owner/style": (f"owner/style@{COMMIT}/ink.safetensors", ["ink.safetensors"]),
    "model.lora=owner/styles@main/b.safetensors": (f"owner/styles@{COMMIT}/b.safetensors", ["b.safetensors"]),
    "model.lora=owner/peft": (
        f"owner/peft@{COMMIT}/adapter_model.safetensors",
        ["adapter_config.json", "adapter_model.safetensors"],
    ),
    "model.transformer_from=https://huggingface.co/owner/single/blob/main/fp8/net.safetensors": (
        f"owner/single@{COMMIT}/fp8/net.safetensors",
        ["fp8/net.safetensors"],
    ),
}
FOLDERS = {"model.transformer_from=owner/alone": "transformer/", "model.transformer_from=owner/bare": ""}
REFUSED = {
    "gated": "owner/gated is gated: accept its terms at",
    "forbidden": "refused by the hub (403 Please enable access to public gated repositories); let your token",
    "absent": "owner/absent is no folder, and the hub has no such model",
    "language": "is not a whole diffusers pipeline: no model_index.json",
    "alone": "no model_index.json; to run a transformer alone, give it as model.transformer_from",
    "short": "is not a whole diffusers pipeline: no transformer/diffusion_pytorch_model-00002-of-",
    "flux@v9": "owner/flux has no model.revision=v9",
    "model.lora=owner/styles": "has 2 weights files; name one",
    "model.lora=owner/style/pen.safetensors": "model.lora=owner/style has no pen.safetensors",
    "model.lora=owner/style@v9": "model.lora=owner/style has no @v9",
    "model.lora=owner/forbidden": "model.lora=owner/forbidden was refused by the hub (403",
    "model.transformer_from=owner/language": "has no config.json or transformer/config.json",
    "workload.checkpoint=owner/forbidden": "workload.checkpoint=owner/forbidden was refused by the hub (403",
    "workload.checkpoint=owner/gated": "workload.checkpoint=owner/gated is gated",
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, _, name, verb, revision, file = [*path.split("/", 5), "", "", "", ""][:6]
        repo = self.server.root / name
        if name == "gated":
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif name == "forbidden":
            self.answer(403, b"", {"X-Error-Message": "Please enable access to public gated repositories"})
        elif not (name and repo.is_dir()):
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif verb in ("", "revision"):
            self.answer(200, json.dumps({"id": f"owner/{name}", "sha": COMMIT}).encode())
        elif verb == "tree":
            files = [str(file.relative_to(repo)) for file in repo.rglob("*") if file.is_file()]
            self.answer(
                200, json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in files]).encode()
            )
        elif (repo / file).is_file():
            body = (repo / file).read_bytes()
            self.answer(200, body, {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        self.server.requests += 1


def publish(saved, root):
    flux = shutil.copytree(saved / "flux", root / "flux")
    for spare in ["flux1-dev.safetensors", f"{WEIGHTS}.bin", f"{WEIGHTS}.fp16.safetensors"]:
        (flux / spare).write_text("another copy of the weights")
    for name in ("schnell", "dit"):
        shutil.copytree(saved / name, root / name)
    shutil.copytree(saved / "flux", root / "planned")
    shutil.copytree(saved / "flux", root / "short", ignore=shutil.ignore_patterns("*-00002-of-*"))
    (root / "language").mkdir()
    shutil.copytree(saved / "flux/transformer", root / "alone/transformer")
    shutil.copytree(saved / "flux/transformer", root / "bare")
    for file in ONE_FILE:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(saved / "flux.safetensors", root / file)
    (root / "peft/adapter_config.json").write_text("{}")


@pytest.fixture(scope="module")
def hub(saved, tmp_path_factory):
    home = tmp_path_factory.mktemp("hub")
    publish(saved.root, home / "repos")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.requests = home / "repos", 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")}
    env = {key: value for key, value in env.items() if not key.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(home / "cache")}
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "BASE": str(saved.root / "flux")}

    def attempts(*names, **more):
        command = [sys.executable, "-m", "tests.workloads.diffusion.models.hub_client", *names]
        process = subprocess.run(
            command, cwd=ROOT, env=env | more, capture_output=True, text=True, timeout=300
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    try:
        online = attempts("flux", "schnell", "dit", "planned", *FETCHED, *FOLDERS, *REFUSED)
        asked = server.requests
        offline = attempts(
            "flux", "planned", "absent", "model.lora=owner/absent", *FETCHED, *FOLDERS, HF_HUB_OFFLINE="1"
        )
        yield SimpleNamespace(online=online, offline=offline, asked_offline=server.requests - asked)
    finally:
        server.shutdown()
        server.server_close()


def test_planning_downloads_the_configs_alone(hub):
    configs = [
        "model_index.json",
        "scheduler/scheduler_config.json",
        "transformer/config.json",
        "vae/config.json",
    ]
    assert hub.online["planned"] == {"revision": COMMIT, "files": configs}


@pytest.mark.parametrize("name", ["flux", "schnell", "dit"])
def test_one_copy_of_what_is_needed_is_downloaded(name, hub, saved):
    """Shards, a variant with no plain copy, and pickles."""
    published = [file.relative_to(saved.root / name) for file in (saved.root / name).rglob("*.*")]
    needed = {str(file) for file in published if not file.match("vae/diffusion*")}
    assert set(hub.online[name]["files"]) == needed


@pytest.mark.parametrize("line", FETCHED)
def test_one_file_is_pinned_by_the_plan_and_downloaded_after_it(line, hub):
    pinned, files = FETCHED[line]
    assert hub.online[line] == {"pinned": pinned, "planned": [], "files": files, "found": True}


@pytest.mark.parametrize(("line", "within"), FOLDERS.items())
def test_a_repository_with_a_transformer_alone_is_downloaded(line, within, hub, saved):
    assert hub.online[line]["planned"] == [f"{within}config.json"]
    published = sorted(within + file.name for file in (saved.root / "flux/transformer").iterdir())
    assert hub.online[line]["files"] == published


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_what_the_hub_will_not_give_is_explained(name, message, hub):
    assert message in hub.online[name]


def test_with_no_network_the_cache_serves(hub):
    assert hub.offline["flux"] == hub.online["flux"]
    for line in (*FETCHED, *FOLDERS):
        assert hub.offline[line] | {"planned": None} == hub.online[line] | {"planned": None}
    assert hub.asked_offline == 0
    assert "the hub is out of reach" in hub.offline["model.lora=owner/absent"]
    assert "the hub is out of reach" in hub.offline["absent"]
    assert "does not have all of its weights" in hub.offline["planned"]
