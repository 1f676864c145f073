"""Whether the numbers that scale a policy's states or actions can be right. No I/O."""

import math
from collections.abc import Mapping, Sequence


def check_statistics(of: str, statistics: Mapping[str, Sequence[float]]) -> None:
    """They are named `mean`, `std`, `q01` or `q99`. A deviation of 0 is that of a number that never changes."""
    if len({len(numbers) for numbers in statistics.values()}) > 1:
        sizes = ", ".join(f"{len(numbers)} in {name}" for name, numbers in statistics.items())
        raise ValueError(f"the statistics of its {of} differ in length: {sizes}")
    for name, numbers in statistics.items():
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise ValueError(f"the {name} of its {of} must hold finite numbers")
    if any(deviation < 0 for deviation in statistics.get("std", ())):
        raise ValueError(f"the std of its {of} is negative")
    if any(low > high for low, high in zip(statistics.get("q01", ()), statistics.get("q99", ()), strict=False)):
        raise ValueError(f"the q01 of its {of} is above the q99")
