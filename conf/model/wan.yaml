# Wan2.1-T2V-1.3B: 1,418,996,800 parameters.
name: wan
adapter: workloads.diffusion.models.wan.Wan
pipelines: [WanPipeline]
height: 480
width: 832
frames: 81
steps: 50
guidance: 5.0
text_tokens: 512
transformer:
  _class_name: WanTransformer3DModel
  num_layers: 30
  num_attention_heads: 12
  attention_head_dim: 128
  ffn_dim: 8960
  text_dim: 4096
  in_channels: 16
  out_channels: 16
  patch_size: [1, 2, 2]
  rope_max_seq_len: 1024
scheduler:
  _class_name: UniPCMultistepScheduler
  prediction_type: flow_prediction
  use_flow_sigmas: true
  flow_shift: 3.0
vae:
  _class_name: AutoencoderKLWan
  base_dim: 96
  num_res_blocks: 2
  temperal_downsample: [false, true, true]
