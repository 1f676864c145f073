"""What can be said of a mean reward when some rollouts have none. No I/O."""


def mean_range(total: float, scored: int, lowest: float, highest: float, failed: int) -> tuple[float, float]:
    """The least and the most that the mean could be if the failed rollouts had been scored.

    What fails may depend on the answer, so they can't be taken to be like the others. Each could have had any reward
    from 0 to 1, or as far beyond those as the scored ones go.
    """
    count = scored + failed
    return (total + failed * min(0, lowest)) / count, (total + failed * max(1, highest)) / count
