"""This package computes attention for heads of size 128 on Hopper: dense or sparse, in 16 bits or FP8.

The schedule is FlashAttention-3's. A task is one block of 128 queries of one head. One warp loads all tiles.
Each of two warpgroups holds 64 of the queries, and takes the softmax of one block of keys while the tensor
cores multiply the previous block's values.
"""
