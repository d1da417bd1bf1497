# FLUX.1-dev: 11,901,408,320 parameters.
name: flux
adapter: workloads.diffusion.models.flux.Flux
pipelines: [FluxPipeline]
cfg: false
packing: 2
height: 1024
steps: 28
guidance: 3.5
text_tokens: 512
variants:
  - when: {transformer: {guidance_embeds: false}}  # schnell
    then: {steps: 4, guidance: 0.0, text_tokens: 256}
transformer:
  _class_name: FluxTransformer2DModel
  num_layers: 19
  num_single_layers: 38
  num_attention_heads: 24
  attention_head_dim: 128
  axes_dims_rope: [16, 56, 56]
  joint_attention_dim: 4096
  pooled_projection_dim: 768
  in_channels: 64
  patch_size: 1
  guidance_embeds: true
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  shift: 3.0
  use_dynamic_shifting: true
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
  vae_tiling: by_size
  batches_guidance: false
  lora_parts: [transformer, text_encoder]
  published: black-forest-labs/FLUX.1-dev
  engines:
    xdit:
      - {loads: black-forest-labs/FLUX.1-dev, axes: [pipefusion], takes: [max_sequence_length]}
    sglang: {known_as: FLUX.1-dev, text_tokens: 512, flags: {guidance_scale: --embedded-cfg-scale}}
    vllm-omni: {axes: [tensor], text_tokens: 512, spreads_vae: false}
