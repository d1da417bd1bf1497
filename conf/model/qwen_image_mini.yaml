# Qwen-Image's architecture at a size for CPU ranks: 256 px, 256 tokens and up to 32 of text.
defaults:
  - qwen_image
  - _self_

name: qwen_image_mini
dtype: float32
steps: 10
height: 256
text_tokens: 32
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
  axes_dims_rope: [4, 6, 6]
  joint_attention_dim: 64
vae:
  base_dim: 8
  num_res_blocks: 1
