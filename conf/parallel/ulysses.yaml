# `degree` goes to this axis.
preset: ulysses
