"""This package implements `shardsweep.parallelize`, which splits a user's diffusers pipeline over ranks."""
