# Z-Image: 6,154,908,736 parameters.
name: z_image
adapter: workloads.diffusion.models.z_image.ZImage
pipelines: [ZImagePipeline]
height: 1024
steps: 50
guidance: 5.0
unguided_up_to: 0.0
text_tokens: 512
variants:
  - when: {checkpoint_scheduler: {shift: 3.0}}  # Turbo, whose configs differ in nothing else
    then: {steps: 8, guidance: 0.0}
transformer:
  _class_name: ZImageTransformer2DModel
  n_layers: 30
  n_refiner_layers: 2
  n_heads: 30
  dim: 3840
  axes_dims: [32, 48, 48]
  axes_lens: [1024, 512, 512]
  cap_feat_dim: 2560
  in_channels: 16
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  shift: 6.0
vae:
  _class_name: AutoencoderKL
  down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
  up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
  block_out_channels: [128, 256, 512, 512]
  layers_per_block: 2
  latent_channels: 16
  use_quant_conv: false
  use_post_quant_conv: false
  scaling_factor: 0.3611
  shift_factor: 0.1159
facts:
  size_arguments: {heads: n_heads, layers: n_layers, more_layers: n_refiner_layers, width: dim, positions: axes_lens}
  fixed_sizes: {patch_size: 2, mlp_ratio: 2.666666666666667}  # 8/3, rounded up
  joint_text: true
  vae_tiling: by_size
  lora_parts: [transformer]
  published: Tongyi-MAI/Z-Image
  engines:
    xdit:
      - {loads: Tongyi-MAI/Z-Image, axes: [cfg], text_tokens: 512}
      - {loads: Tongyi-MAI/Z-Image-Turbo, text_tokens: 512}
