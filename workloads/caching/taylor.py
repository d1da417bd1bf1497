"""This cache skips as `interval` does, but extrapolates the residual from the last `order` + 1 computed ones.

It follows TaylorSeer (Liu et al., 2025). Newton's form is exact for a polynomial however the steps are
spaced, and they are uneven where the warm-up ends.
"""

from collections.abc import Sequence

from torch import Tensor

from workloads.caching.interval import Interval


class Taylor(Interval):
    _steps: Sequence[int] = ()  # those that ran, the latest first
    _differences: Sequence[Tensor] = ()  # divided differences over them, from the residual itself upwards

    def remember(self, residual: Tensor) -> None:
        differences = [residual]
        for step, earlier in zip(self._steps[: self.keys.order], self._differences, strict=False):
            differences.append((differences[-1] - earlier) / (self.step - step))
        self._steps, self._differences = [self.step, *self._steps], differences

    def predict(self) -> Tensor:
        residual, factor = self._differences[0], 1
        for step, difference in zip(self._steps, self._differences[1:], strict=False):
            factor *= self.step - step
            residual = residual.add(difference, alpha=factor)
        return residual
