"""This package keeps weights in host memory, and brings them to the GPU only while they are in use."""
