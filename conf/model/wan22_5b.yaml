# Wan2.2-TI2V-5B: 4,999,787,712 parameters. Its VAE shrinks a frame 16 times.
defaults:
  - wan
  - _self_

name: wan22_5b
pipeline:
  expand_timesteps: true
height: 704
width: 1280
frames: 121
transformer:
  num_attention_heads: 24
  ffn_dim: 14336
  in_channels: 48
  out_channels: 48
scheduler:
  flow_shift: 5.0
vae:
  base_dim: 160
  decoder_base_dim: 256
  is_residual: true
  z_dim: 48
  patch_size: 2
  in_channels: 12
  out_channels: 12
  scale_factor_spatial: 16
  latents_mean: [0.0]  # a checkpoint has one for each channel
  latents_std: [1.0]
facts:
  published: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  engines:
    sglang: {known_as: Wan2.2-TI2V-5B-Diffusers}
