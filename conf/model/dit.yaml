# DiT-XL/2 at 256 px: 749,826,464 parameters.
name: dit
adapter: workloads.diffusion.models.dit.DiT
pipelines: [DiTPipeline]
steps: 50
guidance: 4.0
class_label: 207  # golden retriever
transformer:
  _class_name: DiTTransformer2DModel
  num_layers: 28
  num_attention_heads: 16
  attention_head_dim: 72
  num_embeds_ada_norm: 1000
  in_channels: 4
  out_channels: 8
  patch_size: 2
  sample_size: 32
scheduler:
  _class_name: DDIMScheduler
  clip_sample: false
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
  published: facebook/DiT-XL-2-256
