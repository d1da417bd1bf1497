# The keys and their defaults are in launcher/config/schema.py; docs/config.md explains them.
defaults:
  - schema
  - workload: diffusion
  - model: pixart_mini
  - parallel: ulysses
  - cache: none
  - sparsity: none
  - launcher: local
  - site: null
  - _self_
