# Flux's architecture at a size for CPU ranks: 256 px, 256 tokens and 32 of text.
defaults:
  - flux
  - _self_

name: flux_mini
dtype: float32
steps: 10
height: 256
text_tokens: 32
transformer:
  num_layers: 3
  num_single_layers: 5
  num_attention_heads: 8
  attention_head_dim: 16
  axes_dims_rope: [4, 6, 6]
  joint_attention_dim: 64
  pooled_projection_dim: 32
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
