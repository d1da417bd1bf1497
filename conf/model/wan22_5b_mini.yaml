# Wan2.2-5B's architecture at a size for CPU ranks: 9 frames of 256 × 384 px, 288 tokens.
defaults:
  - wan22_5b
  - _self_

name: wan22_5b_mini
dtype: float32
steps: 10
height: 256
width: 384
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
  decoder_base_dim: 8
  num_res_blocks: 1
