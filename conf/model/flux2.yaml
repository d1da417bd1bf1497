# FLUX.2-dev: 32,223,281,152 parameters.
name: flux2
adapter: workloads.diffusion.models.flux2.Flux2
pipelines: [Flux2Pipeline, Flux2KleinPipeline]
cfg: false
packing: 2
height: 1024
steps: 50
guidance: 4.0
text_tokens: 512
variants:
  - when: {transformer: {guidance_embeds: false}}  # klein's base
    then: {cfg: true}
  - when: {pipeline: {is_distilled: true}}  # klein
    then: {cfg: false, steps: 4, guidance: 1.0}
transformer:
  _class_name: Flux2Transformer2DModel
  num_layers: 8
  num_single_layers: 48
  num_attention_heads: 48
  attention_head_dim: 128
  axes_dims_rope: [32, 32, 32, 32]
  joint_attention_dim: 15360
  mlp_ratio: 3.0
  in_channels: 128
  patch_size: 1
  guidance_embeds: true
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  shift: 3.0
  use_dynamic_shifting: true
vae:
  _class_name: AutoencoderKLFlux2
  block_out_channels: [128, 256, 512, 512]
  layers_per_block: 2
facts:
  text_encoder_parameters: 24.0e+9
  vae_tiling: by_size
  batches_guidance: false
  lora_parts: [transformer]
  published: black-forest-labs/FLUX.2-dev
  engines:
    xdit:
      - {loads: black-forest-labs/FLUX.2-dev, axes: [pipefusion], takes: [max_sequence_length]}
    sglang: {known_as: FLUX.2-dev, text_tokens: 512, flags: {guidance_scale: --embedded-cfg-scale}}
    vllm-omni: {text_tokens: 512}
