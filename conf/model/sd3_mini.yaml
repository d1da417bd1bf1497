# SD3's architecture at a size for CPU ranks: 256 px, 256 tokens and 33 of text.
defaults:
  - sd3
  - _self_

name: sd3_mini
dtype: float32
steps: 10
text_tokens: 33
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
  joint_attention_dim: 64
  pooled_projection_dim: 32
  sample_size: 32
  pos_embed_max_size: 64
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
