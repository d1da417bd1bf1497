# `degree` goes to this axis.
preset: cfg
