"""Plans and fetches each `owner/NAME[@REVISION]` given, and prints what came of it.

The hub's library reads its settings on import, so each environment takes a process.
"""

import json
import os
import sys

from launcher.compose import Composer, resolve
from workloads.diffusion import checkpoint
from workloads.spec import BadInput


def attempt(composer, wanted):
    name, _, revision = wanted.partition("@")
    lines = [f"model={'dit' if name == 'dit' else 'flux'}", f"model.checkpoint=owner/{name}"]
    model = resolve(composer.compose([*lines, f"model.revision={revision or 'null'}"]).model)
    try:
        checkpoint.adopt(model)
        if name != "planned" or "HF_HUB_OFFLINE" in os.environ:
            checkpoint.fetch(model, ("transformer",))
    except BadInput as error:
        return str(error)
    folder = checkpoint.folder(model)
    files = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    return {"revision": model["revision"], "files": files}


if __name__ == "__main__":
    composer = Composer()
    print(json.dumps({wanted: attempt(composer, wanted) for wanted in sys.argv[1:]}))
