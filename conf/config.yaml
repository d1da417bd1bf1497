# The keys and their defaults are in launcher/config/schema.py; `shardsweep --keys` lists them.
defaults:
  - schema
  - workload: diffusion
  - model: pixart_mini
  - parallel: null  # planning chooses ulysses, or data for a program that is told of no axis
  - cache: none
  - sparsity: none
  - launcher: local
  - site: null
  - _self_
