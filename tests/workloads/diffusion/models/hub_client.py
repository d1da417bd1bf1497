"""Plans and fetches each `owner/NAME[@REVISION]` given, and prints what came of it.

`KEY=VALUE` gives another key than the checkpoint, with the saved Flux pipeline that `BASE` names.

The hub's library reads its settings on import, so each environment takes a process.
"""

import json
import os
import sys

from launcher.config.compose import Composer, resolve
from workloads.config import ModelSpec
from workloads.diffusion.loading import checkpoint, lora_files, origin, transformer_from
from workloads.generate import checkpoint as gpt2
from workloads.spec import BadInput


def attempt_key(composer, line):
    key, _, value = line.partition("=")
    try:
        if key == "workload.checkpoint":
            return gpt2.resolve(value, None)
        model = resolve(
            composer.compose(["model=flux", f"model.checkpoint={os.environ['BASE']}", line]).model
        )
        origin.adopt(model := ModelSpec.of(model))
        pinned = model[key.removeprefix("model.")]
        path = lora_files.sources(model)[0].local if key == "model.lora" else transformer_from.path(model)
        snapshot = next(folder for folder in (path, *path.parents) if folder.parent.name == "snapshots")
        planned = files_in(snapshot)
        (lora_files if key == "model.lora" else transformer_from).fetch(model)
    except BadInput as error:
        return str(error)
    return {"pinned": pinned, "planned": planned, "files": files_in(snapshot), "found": path.exists()}


def files_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def attempt(composer, wanted):
    if "=" in wanted:
        return attempt_key(composer, wanted)
    name, _, revision = wanted.partition("@")
    lines = [f"model={'dit' if name == 'dit' else 'flux'}", f"model.checkpoint=owner/{name}"]
    model = resolve(composer.compose([*lines, f"model.revision={revision or 'null'}"]).model)
    try:
        checkpoint.adopt(model := ModelSpec.of(model))
        if name != "planned" or "HF_HUB_OFFLINE" in os.environ:
            checkpoint.fetch(model, ("transformer",))
    except BadInput as error:
        return str(error)
    return {"revision": model["revision"], "files": files_in(checkpoint.folder(model))}


if __name__ == "__main__":
    composer = Composer()
    print(json.dumps({wanted: attempt(composer, wanted) for wanted in sys.argv[1:]}))
