# `degree` goes to this axis.
preset: pipefusion
