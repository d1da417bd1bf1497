# HunyuanVideo: 12,821,012,544 parameters.
name: hunyuan_video
adapter: workloads.diffusion.models.hunyuan_video.HunyuanVideo
pipelines: [HunyuanVideoPipeline]
cfg: false
height: 720
width: 1280
frames: 129
steps: 50
guidance: 6.0
text_tokens: 256
transformer:
  _class_name: HunyuanVideoTransformer3DModel
  num_layers: 20
  num_single_layers: 40
  num_refiner_layers: 2
  num_attention_heads: 24
  attention_head_dim: 128
  rope_axes_dim: [16, 56, 56]
  text_embed_dim: 4096
  pooled_projection_dim: 768
  mlp_ratio: 4.0
  in_channels: 16
  out_channels: 16
  patch_size: 2
  patch_size_t: 1
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
  shift: 7.0
vae:
  _class_name: AutoencoderKLHunyuanVideo
  block_out_channels: [128, 256, 512, 512]
  layers_per_block: 2
  spatial_compression_ratio: 8
  temporal_compression_ratio: 4
facts:
  unsupported_arguments: [image_condition_type]
  joint_text: true
  text_encoder_parameters: 7.6e+9
  vae_tiling: by_stride
  batches_guidance: false
  lora_parts: [transformer]
  published: hunyuanvideo-community/HunyuanVideo
  engines:
    xdit:
      - {loads: tencent/HunyuanVideo, same_as: hunyuanvideo-community/HunyuanVideo, takes: [num_frames], text_tokens: 256}
