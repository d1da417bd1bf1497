"""Save a tiny Stable Diffusion 3 in the folder `tiny`, and write `prompts.txt`.

They stand in for your checkpoint and your prompts. The weights are random, so the pictures show nothing.
"""

import string
from pathlib import Path

import diffusers
import torch
import transformers

PROMPTS = ["a red fox in the snow", "a lighthouse at night", "a bowl of lemons", "an old map of an island"]


def clip(suffix: str) -> dict[str, object]:
    """Return a tokenizer that spells out each word, and its encoder."""
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocab = {token: number for number, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    sizes = {"hidden_size": 16, "projection_dim": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=len(vocab), num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes
    )
    return {
        f"tokenizer{suffix}": transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=32),
        f"text_encoder{suffix}": transformers.CLIPTextModelWithProjection(config),
    }


torch.manual_seed(0)
transformer = diffusers.SD3Transformer2DModel(
    sample_size=16,
    in_channels=4,
    out_channels=4,
    num_layers=4,
    num_attention_heads=4,
    attention_head_dim=16,
    caption_projection_dim=64,
    joint_attention_dim=32,
    pooled_projection_dim=32,
)
vae = diffusers.AutoencoderKL(block_out_channels=[32], shift_factor=0.0)
pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]]
t5 = transformers.T5Config(vocab_size=len(pieces), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
diffusers.StableDiffusion3Pipeline(
    transformer=transformer,
    vae=vae,
    scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    **clip(""),
    **clip("_2"),
    tokenizer_3=transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
    text_encoder_3=transformers.T5EncoderModel(t5),
).save_pretrained("tiny")
Path("prompts.txt").write_text("\n".join(PROMPTS) + "\n")
