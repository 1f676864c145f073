"""A robot's mini-batch. Importing this loads no numpy, which a machine that only reads the config may lack."""

from dataclasses import dataclass

from ng_core.protocol.arrays import Array, Arrays


@dataclass(frozen=True)
class MiniBatch:
    """Rows of the step's table, which has the payloads' arrays, `instruction`, `advantage` and perhaps `target`."""

    table: Arrays
    rows: Array
