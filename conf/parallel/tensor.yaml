# `degree` goes to this axis.
preset: tensor
