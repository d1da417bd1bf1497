# PixArt-XL-2-1024-MS: 611,349,152 parameters.
name: pixart
adapter: workloads.diffusion.models.pixart.PixArt
pipelines: [PixArtAlphaPipeline, PixArtSigmaPipeline]
steps: 20
guidance: 4.5
text_tokens: 120
variants:
  - when: {pipelines: [PixArtSigmaPipeline]}
    then: {text_tokens: 300}
transformer:
  _class_name: PixArtTransformer2DModel
  num_layers: 28
  num_attention_heads: 16
  attention_head_dim: 72
  cross_attention_dim: 1152
  caption_channels: 4096
  in_channels: 4
  out_channels: 8
  patch_size: 2
  sample_size: 128
scheduler:
  _class_name: DPMSolverMultistepScheduler
  algorithm_type: dpmsolver++
vae:
  _class_name: AutoencoderKL
  down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
  up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
  block_out_channels: [128, 256, 512, 512]
  layers_per_block: 2
  latent_channels: 4
  scaling_factor: 0.18215
facts:
  vae_tiling: by_size
  fixed_call: {use_resolution_binning: false}
  published: PixArt-alpha/PixArt-XL-2-1024-MS
  engines:
    xdit:
      - {pipeline: PixArtAlphaPipeline, loads: examples.pixartalpha_example, axes: [pipefusion, cfg], text_tokens: 120}
      - {pipeline: PixArtSigmaPipeline, loads: examples.pixartsigma_example, axes: [pipefusion, cfg], text_tokens: 300}
