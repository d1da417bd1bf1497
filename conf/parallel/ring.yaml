# `degree` goes to this axis.
preset: ring
