# Wan2.2-T2V-A14B: two transformers of 14,288,491,584 parameters each.
defaults:
  - wan
  - _self_

name: wan22
pipeline:
  boundary_ratio: 0.875
height: 720
width: 1280
steps: 40
guidance: 4.0
guidance_2: 3.0
transformer:
  num_layers: 40
  num_attention_heads: 40
  ffn_dim: 13824
facts:
  published: Wan-AI/Wan2.2-T2V-A14B-Diffusers
  engines:
    sglang: {known_as: Wan2.2-T2V-A14B-Diffusers}
