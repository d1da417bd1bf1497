"""Small diffusers pipelines with real text encoders, saved in the forms in which real ones are published."""

import json
import string

import diffusers
import torch
import transformers

PROMPT = "a red fox"
WIDTH = 32
HEADS = {"num_attention_heads": 4, "attention_head_dim": 8}


def scrambled(module):
    """As initialised, biases and gates are zero or small, and a fault would hardly show."""
    for name, weight in module.named_parameters():
        if weight.ndim > 1 and name.endswith("weight"):
            weight.data.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.data.normal_(1 if name.endswith(("weight", "gamma")) else 0, 0.2)
    return module.eval()


def t5(kind="T5"):
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in PROMPT.split())]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=len(tokenizer), d_model=WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return tokenizer, getattr(transformers, f"{kind}EncoderModel")(config).eval()


def clip(kind):
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocab = {token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=10)
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocab),
        hidden_size=8,
        projection_dim=8,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=1,
    )
    return tokenizer, kind(config).eval()


def text_parts(*encoders):
    parts = {}
    for suffix, (tokenizer, encoder) in zip(("", "_2", "_3"), encoders, strict=False):
        parts |= {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": encoder}
    return parts


def image_vae(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return scrambled(
        diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks, **options)
    )


def flux(dev):
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=2,
        in_channels=16,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=8,
        axes_dims_rope=[2, 2, 4],
        guidance_embeds=dev,
        **HEADS,
    )
    return diffusers.FluxPipeline(
        transformer=scrambled(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=dev),
        vae=image_vae(scaling_factor=0.36, shift_factor=0.12),
        **text_parts(clip(transformers.CLIPTextModel), t5()),
    )


def sd3(three_five):
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=4,
        in_channels=4,
        out_channels=4,
        sample_size=8,
        pos_embed_max_size=12,
        joint_attention_dim=WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=16,
        **HEADS,
        **({"qk_norm": "rms_norm", "dual_attention_layers": [0, 2]} if three_five else {}),
    )
    transformer.pos_embed.pos_embed.normal_()  # a checkpoint's table need not be the computed one
    clips = [clip(transformers.CLIPTextModelWithProjection) for _ in range(2)]
    return diffusers.StableDiffusion3Pipeline(
        transformer=scrambled(transformer),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(scaling_factor=1.5, shift_factor=0.06),
        **text_parts(*clips, (None, None) if three_five else t5()),
    )


def wan():
    transformer = diffusers.WanTransformer3DModel(num_layers=4, text_dim=WIDTH, ffn_dim=48, **HEADS)
    return diffusers.WanPipeline(
        transformer=scrambled(transformer),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        vae=scrambled(diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1)),
        **text_parts(t5("UMT5")),
    )


def dit():
    transformer = diffusers.DiTTransformer2DModel(num_layers=2, out_channels=8, sample_size=10, **HEADS)
    scheduler = diffusers.DDIMScheduler(clip_sample=False)
    return diffusers.DiTPipeline(scrambled(transformer), image_vae(), scheduler)


def sigma():
    transformer = diffusers.PixArtTransformer2DModel(
        num_layers=2,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        sample_size=128,
        use_additional_conditions=False,
        **HEADS,
    )
    return diffusers.PixArtSigmaPipeline(
        transformer=scrambled(transformer),
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=image_vae(scaling_factor=0.13),
        **text_parts(t5()),
    )


def edit_json(path, drop=(), **changes):
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in drop}))


def save_as_of_2023(pipeline, folder):
    """Pickles only, the transformer under its old class name, and the VAE's attention under its old keys."""
    pipeline.save_pretrained(folder, safe_serialization=False)
    edit_json(folder / "transformer/config.json", ["norm_eps"], _class_name="Transformer2DModel")
    edit_json(folder / "vae/config.json", ["scaling_factor", "shift_factor"])
    old = {}
    for key, value in pipeline.vae.state_dict().items():
        for new_name, old_name in [
            ("to_q", "query"),
            ("to_k", "key"),
            ("to_v", "value"),
            ("to_out.0", "proj_attn"),
        ]:
            key = key.replace(new_name, old_name)
        old[key] = value
    torch.save(old, folder / "vae/diffusion_pytorch_model.bin")


def save_all(root):
    """The pipelines by name. Each is saved in the folder of that name."""
    torch.manual_seed(0)
    made = {"flux": flux(True), "schnell": flux(False), "sd3": sd3(False), "sd35": sd3(True)}
    made |= {"wan": wan(), "dit": dit(), "sigma": sigma()}
    options = {"flux": {"max_shard_size": "100KB"}, "schnell": {"variant": "fp16", "max_shard_size": "100KB"}}
    options["sd3"] = {"variant": "fp16"}
    for name, pipeline in made.items():
        pipeline.set_progress_bar_config(disable=True)
        if name == "dit":
            save_as_of_2023(pipeline, root / name)
        else:
            pipeline.save_pretrained(root / name, **options.get(name, {}))
    return made
