"""This package holds the layouts and the strategies that carry them out. Nothing here names a model.

`layout`, `rules` and `schedule` import no torch, so that a plan can be made without it.
"""
