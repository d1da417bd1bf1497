# LongCat-Image's architecture at a size for CPU ranks.
name: longcat
adapter: workloads.diffusion.models.longcat.LongCat
pipelines: [LongCatImagePipeline]
packing: 2
dtype: float32
height: 64
steps: 2
text_tokens: 7
transformer:
  _class_name: LongCatImageTransformer2DModel
  num_layers: 1
  num_single_layers: 1
  num_attention_heads: 4
  attention_head_dim: 8
  axes_dims_rope: [2, 2, 4]
  joint_attention_dim: 16
  in_channels: 64
  patch_size: 1
scheduler:
  _class_name: FlowMatchEulerDiscreteScheduler
vae:
  _class_name: AutoencoderKL
  block_out_channels: [32, 32, 32, 32]
facts:
  batches_guidance: false
  fixed_call: {enable_prompt_rewrite: false}
  published: meituan-longcat/LongCat-Image
  engines:
    sglang: {known_as: LongCat-Image, text_tokens: 512}
