# PixArt's architecture at a size for CPU ranks: 256 px, 256 tokens.
defaults:
  - pixart
  - _self_

name: pixart_mini
dtype: float32
steps: 10
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
  cross_attention_dim: ${product:${.num_attention_heads},${.attention_head_dim}}
  caption_channels: 64
  sample_size: 32
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
