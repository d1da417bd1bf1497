"""Small diffusers pipelines with real text encoders, saved in the forms in which real ones are published."""

import json
import string

import diffusers
import tokenizers
import torch
import transformers

PROMPT = "a red fox"
WIDTH = 32
HEADS = {"num_attention_heads": 4, "attention_head_dim": 8}
SMALL_VAE = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
SMALL_VAE |= {"block_out_channels": [8, 8], "norm_num_groups": 4}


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


def chat_tokenizer():
    """One token a word. Like a chat model's, it makes no text empty."""
    vocab = {word: n for n, word in enumerate(["<pad>", "<unk>", *PROMPT.split()])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = (
        "{% set said = messages[-1].content %}user {{ said if said is string else said[0].text }} assistant"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", chat_template=template
    )


def language_model(layers):
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "head_dim": 8}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": 2, "num_key_value_heads": 1}


def qwen3(layers):
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**language_model(layers)))
    return chat_tokenizer(), scrambled(model)


def text_parts(*encoders):
    parts = {}
    for suffix, (tokenizer, encoder) in zip(("", "_2", "_3"), encoders, strict=False):
        parts |= {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": encoder}
    return parts


def image_vae(**options):
    return scrambled(diffusers.AutoencoderKL(**SMALL_VAE, **options))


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


def wan22():
    return diffusers.WanPipeline(
        **wan().components | {"transformer_2": wan().transformer}, boundary_ratio=0.9
    )


def wan_from_a_picture():
    """Wan2.1's, which attends to CLIP's view of the picture, and so has no adapter."""
    sizes = {"num_layers": 2, "in_channels": 36, "text_dim": WIDTH, "ffn_dim": 48}
    net = diffusers.WanTransformer3DModel(**sizes, image_dim=8, added_kv_proj_dim=32, **HEADS)
    clip = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    encoder = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**clip, image_size=8, patch_size=4))
    return diffusers.WanImageToVideoPipeline(
        **wan().components | {"transformer": scrambled(net)},
        image_encoder=encoder,
        image_processor=transformers.CLIPImageProcessor(crop_size=8, size=8),
    )


def wan22_5b():
    sizes = {"num_layers": 2, "text_dim": WIDTH, "ffn_dim": 48, "in_channels": 6, "out_channels": 6}
    packed = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    latent = {"z_dim": 6, "latents_mean": [0.1 * n for n in range(6)], "latents_std": [1.5, 0.7] * 3}
    vae = diffusers.AutoencoderKLWan(base_dim=4, num_res_blocks=1, is_residual=True, **packed, **latent)
    parts = {
        "transformer": scrambled(diffusers.WanTransformer3DModel(**sizes, **HEADS)),
        "vae": scrambled(vae),
    }
    return diffusers.WanPipeline(**wan().components | parts, expand_timesteps=True)


def qwen():
    sizes = {"num_layers": 2, "joint_attention_dim": 16, "axes_dims_rope": [2, 2, 4]}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config=language_model(2) | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 1},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": 16,
        },
    )
    return diffusers.QwenImagePipeline(
        transformer=scrambled(diffusers.QwenImageTransformer2DModel(**sizes, **HEADS)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02),
        vae=scrambled(diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1)),
        **text_parts((chat_tokenizer(), scrambled(transformers.Qwen2_5_VLForConditionalGeneration(config)))),
    )


def flux2(klein, distilled=False):
    sizes = {"num_layers": 2, "num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 48}
    net = diffusers.Flux2Transformer2DModel(
        axes_dims_rope=[2] * 4, guidance_embeds=not klein, **sizes, **HEADS
    )
    vae = scrambled(diffusers.AutoencoderKLFlux2(**SMALL_VAE, latent_channels=4))
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    parts = {"transformer": scrambled(net), "vae": vae, "scheduler": scheduler}
    if klein:
        return diffusers.Flux2KleinPipeline(**parts, **text_parts(qwen3(27)), is_distilled=distilled)
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Mistral3Config(text_config=language_model(30), vision_config=vision)
    encoder = scrambled(transformers.Mistral3ForConditionalGeneration(config))
    return diffusers.Flux2Pipeline(**parts, **text_parts((chat_tokenizer(), encoder)))


def z_image():
    sizes = {"dim": 48, "n_heads": 4, "n_layers": 2, "n_refiner_layers": 2, "axes_dims": [4, 4, 4]}
    return diffusers.ZImagePipeline(
        transformer=scrambled(diffusers.ZImageTransformer2DModel(in_channels=4, cap_feat_dim=16, **sizes)),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=image_vae(scaling_factor=0.36, shift_factor=0.12),
        **text_parts(qwen3(3)),
    )


def sensitive():
    """Its attention is so sharp that bfloat16's rounding moves a prediction by several percent."""
    pipeline = z_image()
    net = scrambled(type(pipeline.transformer).from_config(pipeline.transformer.config, n_layers=6))
    for name, weight in net.named_parameters():
        weight.data *= 5 if "norm_q" in name else 1
    return diffusers.ZImagePipeline(**pipeline.components | {"transformer": net})


def hunyuan():
    sizes = {"num_layers": 2, "num_single_layers": 2, "text_embed_dim": 16, "pooled_projection_dim": 8}
    net = diffusers.HunyuanVideoTransformer3DModel(rope_axes_dim=[2, 2, 4], mlp_ratio=2.0, **sizes, **HEADS)
    vae = diffusers.AutoencoderKLHunyuanVideo(
        block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=2
    )
    llama = scrambled(transformers.LlamaModel(transformers.LlamaConfig(**language_model(3))))
    return diffusers.HunyuanVideoPipeline(
        transformer=scrambled(net),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        vae=scrambled(vae),
        **text_parts((chat_tokenizer(), llama), clip(transformers.CLIPTextModel)),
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
    made |= {
        "wan22": wan22(),
        "wan22_5b": wan22_5b(),
        "qwen": qwen(),
        "z_image": z_image(),
        "hunyuan": hunyuan(),
    }
    made |= {"flux2": flux2(False), "klein": flux2(True, distilled=True), "klein_base": flux2(True)}
    made["sensitive"] = sensitive()
    options = {"flux": {"max_shard_size": "100KB"}, "schnell": {"variant": "fp16", "max_shard_size": "100KB"}}
    options["sd3"] = {"variant": "fp16"}
    for name, pipeline in made.items():
        pipeline.set_progress_bar_config(disable=True)
        if name == "dit":
            save_as_of_2023(pipeline, root / name)
        else:
            pipeline.save_pretrained(root / name, **options.get(name, {}))
    return made
