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
facts:
  float32_vae: true
  vae_tiling: by_stride
  batches_guidance: false
  lora_parts: [transformer]
  published: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  explicit_call: {negative_prompt: ""}
  explicit_scheduler: [flow_shift]
  engines:
    xdit:
      - loads: Wan-AI/Wan2.1-T2V-14B-Diffusers
        takes: [num_frames, negative_prompt, guidance_scale_2, model.scheduler.flow_shift]
        text_tokens: 512
      - loads: Wan-AI/Wan2.2-T2V-A14B-Diffusers
        takes: [num_frames, negative_prompt, guidance_scale_2, model.scheduler.flow_shift]
        text_tokens: 512
      - loads: Wan-AI/Wan2.2-TI2V-5B-Diffusers
        takes: [num_frames, negative_prompt, guidance_scale_2, model.scheduler.flow_shift]
        text_tokens: 512
        task: t2v
    sglang:
      text_tokens: 512
      flags: {model.scheduler.flow_shift: --flow-shift, guidance_scale_2: --guidance-scale-2}
    vllm-omni: {text_tokens: 512, video: true}
