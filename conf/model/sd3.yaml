# Stable Diffusion 3 medium: 2,028,328,000 parameters.
name: sd3
adapter: workloads.diffusion.models.sd3.SD3
pipelines: [StableDiffusion3Pipeline]
steps: 28
guidance: 7.0
text_tokens: 333  # CLIP's 77 and T5's 256
transformer:
  _class_name: SD3Transformer2DModel
  num_layers: 24
  num_attention_heads: 24
  attention_head_dim: 64
  caption_projection_dim: ${mul:${.num_attention_heads},${.attention_head_dim}}
  joint_attention_dim: 4096
  pooled_projection_dim: 2048
  in_channels: 16
  out_channels: 16
  patch_size: 2
  sample_size: 128
  pos_embed_max_size: 192
  qk_norm: null
  dual_attention_layers: []
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  shift: 3.0
vae:
  _class_name: AutoencoderKL
  down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
  up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
  block_out_channels: [128, 256, 512, 512]
  layers_per_block: 2
  latent_channels: 16
  use_quant_conv: false
  use_post_quant_conv: false
  scaling_factor: 1.5305
  shift_factor: 0.0609
facts:
  position_table: true
  vae_tiling: by_size
  first_tokenizer_tokens: 77
  lora_parts: [transformer, text_encoder, text_encoder_2]
  published: stabilityai/stable-diffusion-3-medium-diffusers
  engines:
    xdit:
      - {loads: stabilityai/stable-diffusion-3.5-large, axes: [pipefusion, cfg], text_tokens: 256}
    sglang: {known_as: stable-diffusion-3-medium, text_tokens: 256, axes: [cfg, data], lora: false}
    vllm-omni: {axes: [tensor, cfg], text_tokens: 256}
