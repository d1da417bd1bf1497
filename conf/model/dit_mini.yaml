# DiT's architecture at a size for CPU ranks: 256 px, 256 tokens.
defaults:
  - dit
  - _self_

name: dit_mini
dtype: float32
steps: 10
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
