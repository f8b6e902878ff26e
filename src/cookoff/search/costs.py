"""The runtime model for estimators whose cost is known only from measurements."""

import math
from typing import NamedTuple

#: A fit is at least linear and at most cubic in its size. Other exponents are timing noise.
MIN_EXPONENT, MAX_EXPONENT = 1.0, 3.0


class PowerLawCost(NamedTuple):
    """Runtime proportional to `size ** exponent`, through one measurement.

    The size is a number of rows or of iterations. Journals store the fields in this order.
    """

    size: float
    seconds: float
    #: The default is that of a kernel method in the number of rows.
    exponent: float = 2.0

    def estimate_seconds(self, size: float) -> float:
        return self.seconds * (size / self.size) ** self.exponent

    def estimate_size(self, seconds: float) -> float:
        """Return the largest size that is expected to take at most `seconds`."""
        return self.size * (max(seconds, 0.0) / self.seconds) ** (1 / self.exponent)

    def compute_exponent(self, size: float, seconds: float) -> float:
        """Return the exponent of the power law through this measurement and a second one."""
        return math.log(seconds / self.seconds, size / self.size)

    def update(self, size: float, seconds: float, min_growth: float) -> PowerLawCost:
        """Return the model through a new measurement.

        The exponent is estimated again only if `size` is at least `min_growth` times `self.size`.
        """
        if size < min_growth * self.size:
            return PowerLawCost(size, seconds, self.exponent)
        exponent = self.compute_exponent(size, seconds)
        return PowerLawCost(size, seconds, min(max(exponent, MIN_EXPONENT), MAX_EXPONENT))
