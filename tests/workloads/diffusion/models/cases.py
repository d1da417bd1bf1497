"""The points of the one sweep that these tests share. A case is a dict of overrides."""

from tests.workloads.diffusion.models.pipelines import PROMPT

STEPS = 3
LONG_PROMPT = " ".join([PROMPT] * 11)  # Z-Image pads it to 64 tokens, and the empty one to 32


def size(height, width, **more):
    return {f"workload.{key}": value for key, value in {"height": height, "width": width, **more}.items()}


def layout(**keys):
    return {f"parallel.{key}": value for key, value in keys.items()}


def label(case):
    return "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in case.items() if "model." not in key)


# Saved pipelines, by folder. Those that run stale layouts have 5 × 3 tokens a frame.
_TEXT = {"workload.prompt": PROMPT, "workload.guidance": 3.0, "workload.batch_size": 2}
SAVED = {
    "flux": {"model": "flux", **size(20, 12, text_tokens=7), **_TEXT},
    "schnell": {"model": "flux", **size(20, 12), **_TEXT},
    "sd3": {"model": "sd3", **size(20, 12, text_tokens=17), **_TEXT},
    "sd35": {"model": "sd3", **size(20, 12, text_tokens=13), **_TEXT},
    "wan": {"model": "wan", **size(80, 48, text_tokens=7, frames=5), **_TEXT},
    "dit": {"model": "dit", "workload.class_label": 3, **_TEXT},
    "sigma": {"model": "pixart", **size(24, 16), **_TEXT},
    "wan22": {"model": "wan", **size(80, 48, text_tokens=7, frames=5, guidance_2=2.0), **_TEXT},
    "wan22_5b": {"model": "wan", **size(64, 96, text_tokens=7, frames=5), **_TEXT},
    "qwen": {"model": "qwen_image", **size(80, 48), **_TEXT},
    "flux2": {"model": "flux2", **size(20, 12, text_tokens=7), **_TEXT},
    "klein": {"model": "flux2", **size(20, 12, text_tokens=7), **_TEXT},
    "klein_base": {"model": "flux2", **size(20, 12, text_tokens=7), **_TEXT},
    "z_image": {"model": "z_image", **size(20, 12), **_TEXT, "workload.prompt": LONG_PROMPT},
    "hunyuan": {"model": "hunyuan_video", **size(80, 48, text_tokens=40, frames=5), **_TEXT},
}


def saved(root, name):
    return SAVED[name] | {"model.checkpoint": str(root / name)}


# Random weights, on 3 × 7 tokens a frame, with 7 of text.
_LAYERS = {"model.transformer.num_layers": 2}
_BOTH_KINDS = {"model.transformer.num_layers": 1, "model.transformer.num_single_layers": 1}
MINI = {
    "flux": {"model": "flux_mini", **_LAYERS, "model.transformer.num_single_layers": 2},
    "sd3": {"model": "sd3_mini", **_LAYERS, "model.transformer.pos_embed_max_size": 8},
    "wan": {"model": "wan_mini", **_LAYERS, "workload.frames": 5},
    "dit": {"model": "dit_mini", **_LAYERS},
    "qwen": {"model": "qwen_image_mini", **_LAYERS},
    "flux2": {"model": "flux2_mini", **_BOTH_KINDS},
    "hunyuan": {"model": "hunyuan_video_mini", **_BOTH_KINDS, "workload.frames": 5},
    "wan22": {"model": "wan22_mini", **_LAYERS, "workload.frames": 5},
    "z_image": {"model": "z_image_mini", "model.transformer.n_layers": 1, "workload.prompt": LONG_PROMPT},
}
_ODD = size(48, 112, text_tokens=7, batch_size=3)
_ALONE = [
    layout(ulysses=2),
    layout(ring=2),
    layout(tensor=2),
    layout(patch=2, sync_mode="full_sync"),
    layout(pipefusion=2, warmup_steps=STEPS),
    layout(cfg=2),
    layout(data=2),
]
_HYBRIDS = [
    layout(ulysses=2, tensor=2),
    layout(ring=2, pipefusion=2, warmup_steps=STEPS),
    layout(patch=2, data=2, sync_mode="full_sync"),
    layout(cfg=2, pipefusion=2, num_patches=1),
]
EXACT = [
    model | _ODD | split | ({"workload.text_tokens": 40} if name == "z_image" else {})
    for name, model in MINI.items()
    for split in _ALONE + _HYBRIDS
    if not (name in ("flux", "flux2", "hunyuan") and "parallel.cfg" in split)
]

# 25 image tokens, and text that leaves some ranks with none, with one less than the others, or even.
UNEVEN = [
    MINI[name] | size(80, 80, text_tokens=text) | split
    for name, text, splits in [
        ("flux", 1, [layout(ulysses=2), layout(ring=4), layout(ring=2, tensor=2)]),
        ("flux", 7, [layout(ulysses=4), layout(ulysses=2, ring=2)]),
        ("flux", 8, [layout(ring=2), layout(ulysses=4)]),
        ("sd3", 1, [layout(ring=2), layout(ulysses=4), layout(ulysses=2, pipefusion=2, warmup_steps=STEPS)]),
        ("sd3", 7, [layout(ring=4)]),
        ("qwen", 7, [layout(ulysses=2, ring=2), layout(ring=4)]),
        ("hunyuan", 1, [layout(ulysses=2, ring=2)]),
        ("z_image", 40, [layout(ulysses=2, ring=2)]),
        ("sd3", 8, [layout(ulysses=2), layout(ulysses=2, ring=2)]),
    ]
    for split in splits
]

SHARDED = [
    *(model | _ODD | layout(ulysses=2, shard_weights=True) for model in MINI.values()),
    *(
        MINI[name] | _ODD | split | layout(shard_weights=True)
        for name, split in [
            ("flux", layout(ulysses=2, ring=2)),
            ("wan", layout(ring=2, tensor=2)),
            ("dit", layout(patch=2, cfg=2, sync_mode="full_sync")),
            ("wan22", layout(ring=2, pipefusion=2, warmup_steps=STEPS)),
        ]
    ),
]

THRESHOLD = 0.7  # at which these random models skip some steps
_ADAPTIVE = {"cache": "first_block", "cache.threshold": THRESHOLD}
_FIXED = {"cache": "taylor", "cache.interval": 2, "cache.warmup_steps": 2}
CACHED = [
    MINI[name] | _ODD | {"workload.steps": 7} | cache | split
    for name, cache, split in [
        ("flux", _ADAPTIVE, layout(ulysses=2, ring=2)),
        ("flux", _ADAPTIVE, layout(patch=2, sync_mode="full_sync")),
        ("flux", _ADAPTIVE, layout(ring=2, tensor=2, shard_weights=True)),
        ("flux", _FIXED, layout(pipefusion=2, num_patches=1)),
        ("qwen", _ADAPTIVE | {"cache.threshold": 1.0}, layout(cfg=2, data=2)),
        ("wan22", _FIXED, layout(ulysses=2, cfg=2)),
        *((name, _FIXED, layout(ring=2)) for name in ("sd3", "flux2", "hunyuan", "z_image")),
    ]
]

# The tuned path works modulation out ahead. These tests turn the compiler itself off.
AHEAD = [
    MINI[name] | _ODD | {"compile": True} | split
    for name, split in [
        ("flux", layout(ring=2, pipefusion=2, warmup_steps=STEPS)),
        ("sd3", layout(cfg=2, data=2)),
        ("qwen", layout(ulysses=2, tensor=2)),
    ]
]

_FP8 = {"quantize": "fp8"}
FP8 = [
    MINI[name] | _ODD | _FP8 | split
    for name, split in [
        ("flux", layout(ulysses=2, tensor=2)),
        ("flux", layout(ring=2, shard_weights=True)),
        ("flux", layout(ring=2) | {"workload.steps": 7} | _FIXED),
        ("sd3", layout(pipefusion=2, num_patches=3)),
        ("dit", layout(cfg=2, pipefusion=2, num_patches=1)),
        ("wan22", layout(ring=2, tensor=2)),
        ("qwen", layout(patch=2, data=2)),
        *((name, layout(tensor=2)) for name in ("flux2", "hunyuan")),
    ]
]
FP8_BROKEN = FP8[0] | layout(tensor=1) | {"model.adapter": "tests.workloads.diffusion.models.broken.Faint"}

_SPARSE = {"sparsity": "blocks", "sparsity.keep": 0.4, "sparsity.warmup_steps": 1, "sparsity.block_size": 4}
SPARSE = [
    MINI[name] | _ODD | _SPARSE | split
    for name, split in [
        ("hunyuan", layout(ulysses=2, tensor=2)),
        ("qwen", layout(ulysses=2)),
        ("wan22", layout(ulysses=2, cfg=2) | {"workload.steps": 7} | _FIXED),
    ]
]
SPARSE_BROKEN = SPARSE[1] | {"model.adapter": "tests.workloads.diffusion.models.broken.qwen"}
FP8_ATTENTION = [
    MINI[name] | _ODD | {"quantize": "fp8_attention"} | split
    for name, split in [
        ("qwen", layout(ulysses=2, ring=2)),
        ("qwen", layout(ring=2, pipefusion=2, warmup_steps=STEPS)),
        ("qwen", layout(patch=2)),
        ("wan", layout(ulysses=2) | _SPARSE),
    ]
]
UNPACKED = MINI["wan"] | _ODD | layout(ulysses=2)  # the last of those, without its lossy methods

BROKEN = [
    model | _ODD | layout(ulysses=2) | {"model.adapter": f"tests.workloads.diffusion.models.broken.{name}"}
    for name, model in MINI.items()
]

# On the saved pipelines, so that diffusers can play them through.
_STALE_MODELS = "flux", "sd35", "wan", "wan22", "qwen", "flux2", "hunyuan"
STALE = [
    *((name, layout(patch=2)) for name in _STALE_MODELS),
    ("flux", layout(patch=4, sync_mode="no_sync")),
    *((name, layout(pipefusion=2, num_patches=3)) for name in _STALE_MODELS),
    *((name, layout(pipefusion=4, num_patches=3)) for name in ("flux", "sd35")),
    *((name, layout(pipefusion=2, num_patches=3, ulysses=2)) for name in ("flux", "sd35")),
    ("flux", layout(pipefusion=2, num_patches=3, ring=2)),
    ("wan", layout(pipefusion=2, num_patches=2, warmup_steps=2, cfg=2)),
    ("flux", layout(pipefusion=2, num_patches=3) | {"model.balance_stages": "weights"}),
]
SD35_EXACT = [layout(tensor=2), layout(ulysses=2, ring=2)]
# A LoRA on every layer, with a negative prompt where the model takes one.
WITH_LORA = {"flux": [split for split in _ALONE if "parallel.cfg" not in split], "wan": _ALONE + _HYBRIDS[:2]}
LORA = [(name, split) for name, splits in WITH_LORA.items() for split in splits]
NEGATIVE = "fox a"


def with_lora(root, name):
    lora = {"model.lora": str(root / f"{name}.safetensors"), "model.lora_scale": 0.7}
    return saved(root, name) | lora | {"workload.negative_prompt": NEGATIVE}


# In 16 bits, where a checkpoint's tolerance follows its own rounding.
BFLOAT16 = {"dtype": "bfloat16"}
SENSITIVE = [layout(ring=2), layout(tensor=2), layout(tensor=2) | _FP8]


def sensitive(root):
    return {"model": "z_image", "model.checkpoint": str(root / "sensitive"), **size(64, 64), **BFLOAT16}


def twins_in_bfloat16(root, long_run):
    checkpoints = {name: saved(root, name) | BFLOAT16 for name in (MINI if long_run else ["flux"])}
    return [
        case | layout(ulysses=2) | {"model.adapter": f"tests.workloads.diffusion.models.broken.{name}"}
        for name, case in [*checkpoints.items(), ("z_image", sensitive(root))]
    ]


DECODE = {"workload.decode": True}


def _all_but(cases, *kept):
    return [case for index, case in enumerate(cases) if index not in kept]


# Only `make test-long` runs these. `make test` keeps every model, every layout and some cases of each list.
LONG = [
    *_all_but(EXACT, *range(0, len(EXACT), 6), EXACT.index(UNPACKED)),
    *_all_but(UNEVEN, 0, 4, 9),
    *_all_but(SHARDED, 0, 10),
    *_all_but(BROKEN, 0, 2),
    *_all_but(CACHED, 1, 3),
    *_all_but(AHEAD, 0),
    *_all_but(FP8, 0, 3),
    *_all_but(SPARSE, 1),
    *_all_but(FP8_ATTENTION, 0, 3),
    *_all_but(STALE, 0, 4, 10, 17),
    *_all_but(LORA, 2, 9),
]


def everything(root, long_run):
    def chosen(cases):
        return [case for case in cases if long_run or case not in LONG]

    return [
        *(saved(root, name) | DECODE for name in SAVED),
        saved(root, "flux") | DECODE | layout(pipefusion=2, num_patches=1),
        MINI["wan"] | size(32, 48) | DECODE,
        *(saved(root, name) | split for name, split in chosen(STALE)),
        *(saved(root, "sd35") | split for split in SD35_EXACT),
        *(with_lora(root, name) | split for name, split in chosen(LORA)),
        *chosen(EXACT + UNEVEN + SHARDED + BROKEN + CACHED + AHEAD + FP8),
        FP8_BROKEN,
        *chosen(SPARSE + FP8_ATTENTION),
        SPARSE_BROKEN,
        *(sensitive(root) | split for split in SENSITIVE),
        *twins_in_bfloat16(root, long_run),
    ]
