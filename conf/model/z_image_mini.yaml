# Z-Image's architecture at a size for CPU ranks: 256 px, 256 tokens and 32 or 64 of text.
defaults:
  - z_image
  - _self_

name: z_image_mini
dtype: float32
steps: 10
height: 256
text_tokens: 64
transformer:
  n_layers: 6
  n_heads: 8
  dim: 192  # the MLP is 8/3 as wide
  axes_dims: [8, 8, 8]
  cap_feat_dim: 64
vae:
  block_out_channels: [32, 32, 32, 32]
  layers_per_block: 1
