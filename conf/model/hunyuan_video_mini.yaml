# HunyuanVideo's architecture at a size for CPU ranks: 9 frames of 128 × 192 px, 288 tokens.
defaults:
  - hunyuan_video
  - _self_

name: hunyuan_video_mini
dtype: float32
steps: 10
height: 128
width: 192
frames: 9
text_tokens: 32
transformer:
  num_layers: 3
  num_single_layers: 5
  num_attention_heads: 8
  attention_head_dim: 16
  rope_axes_dim: [4, 6, 6]
  text_embed_dim: 64
  pooled_projection_dim: 32
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
