"""This package forecasts a multi-rank point in one process.

It traces each distinct rank on one device, and then simulates all ranks over a model of the links.
"""
