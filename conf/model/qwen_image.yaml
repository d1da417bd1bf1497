# Qwen-Image: 20,430,401,088 parameters.
name: qwen_image
adapter: workloads.diffusion.models.qwen_image.QwenImage
pipelines: [QwenImagePipeline]
height: 1024
steps: 50
guidance: 4.0
text_tokens: 512
transformer:
  _class_name: QwenImageTransformer2DModel
  num_layers: 60
  num_attention_heads: 24
  attention_head_dim: 128
  axes_dims_rope: [16, 56, 56]
  joint_attention_dim: 3584
  in_channels: 64
  out_channels: 16
  patch_size: 2
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  use_dynamic_shifting: true
  max_image_seq_len: 8192
  max_shift: 0.9
  shift_terminal: 0.02
vae:
  _class_name: AutoencoderKLQwenImage
  base_dim: 96
  num_res_blocks: 2
  temperal_downsample: [false, true, true]
facts:
  unsupported_arguments: [guidance_embeds, zero_cond_t, use_additional_t_cond, use_layer3d_rope]
  in_channels_per_token: true
  text_encoder_parameters: 8.3e+9
  single_frames: true
  vae_tiling: by_stride
  batches_guidance: false
  guidance_argument: true_cfg_scale
  lora_parts: [transformer]
  published: Qwen/Qwen-Image
  engines:
    xdit:
      - {loads: Qwen/Qwen-Image, takes: [negative_prompt], flags: {true_cfg_scale: --guidance_scale}}
    sglang: {known_as: Qwen-Image, text_tokens: 512}
    vllm-omni: {}
    diffusers: {ring_drops_text_mask: true}
