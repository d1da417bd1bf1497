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


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, _, name, verb, revision, file = [*path.split("/", 5), "", "", "", ""][:6]
        repo = self.server.root / name
        if name == "gated":
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        elif not (name and repo.is_dir()):
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", COMMIT):
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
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
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def attempts(*names, **more):
        command = [sys.executable, "-m", "tests.workloads.models.hub_client", *names]
        process = subprocess.run(
            command, cwd=ROOT, env=env | more, capture_output=True, text=True, timeout=300
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    try:
        online = attempts(
            "flux", "schnell", "dit", "planned", "short", "language", "gated", "absent", "flux@v9"
        )
        asked = server.requests
        offline = attempts("flux", "planned", "absent", HF_HUB_OFFLINE="1")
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


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gated", "owner/gated is gated: accept its terms at"),
        ("absent", "owner/absent is no folder, and the hub has no such model"),
        ("language", "is not a whole diffusers pipeline: no model_index.json"),
        ("short", "is not a whole diffusers pipeline: no transformer/diffusion_pytorch_model-00002-of-"),
        ("flux@v9", "owner/flux has no model.revision=v9"),
    ],
)
def test_what_the_hub_will_not_give_is_explained(name, message, hub):
    assert message in hub.online[name]


def test_with_no_network_the_cache_serves(hub):
    assert hub.offline["flux"] == hub.online["flux"]
    assert hub.asked_offline == 0
    assert "the hub is out of reach" in hub.offline["absent"]
    assert "does not have all of its weights" in hub.offline["planned"]
