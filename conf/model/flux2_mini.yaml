# FLUX.2's architecture at a size for CPU ranks: 256 px, 256 tokens and 32 of text.
defaults:
  - flux2
  - _self_

name: flux2_mini
dtype: float32
steps: 10
height: 256
text_tokens: 32
transformer:
  num_layers: 3
  num_single_layers: 5
  num_attention_heads: 8
  attention_head_dim: 16
  axes_dims_rope: [4, 4, 4, 4]
  joint_attention_dim: 64
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
