# Wan's architecture at a size for CPU ranks: 9 frames of 128 × 192 px, 288 tokens.
defaults:
  - wan
  - _self_

name: wan_mini
dtype: float32
steps: 10
height: 128
width: 192
frames: 9
text_tokens: 32
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
  ffn_dim: 512
  text_dim: 64
vae:
  base_dim: 8
  num_res_blocks: 1
