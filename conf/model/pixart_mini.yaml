# PixArt's architecture at a size for CPU ranks: 256 px, 256 tokens.
# Its weights are trained on drawn scenes. Changing `transformer` or `vae` falls back to random ones.
defaults:
  - pixart
  - _self_

name: pixart_mini
dtype: float32
trained: true
steps: 10
guidance: 2.0
transformer:
  num_layers: 8
  num_attention_heads: 8
  attention_head_dim: 16
  cross_attention_dim: ${mul:${.num_attention_heads},${.attention_head_dim}}
  caption_channels: 64
  sample_size: 32
scheduler:
  prediction_type: v_prediction
vae:
  block_out_channels: [16, 16, 32, 32]
  layers_per_block: 1
  norm_num_groups: 4
  mid_block_add_attention: false
  sample_size: 256
  scaling_factor: 1.0
