# `degree` goes to this axis.
preset: data
