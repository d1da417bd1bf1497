# `degree` goes to this axis.
preset: patch
