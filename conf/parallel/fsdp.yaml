# `degree` goes to this axis.
preset: fsdp
