"""Sums of metrics that stay on the device until a mini-batch is done, so that the host never waits for one."""

from collections import defaultdict

import torch

from trainer_server.distributed import sharding
from trainer_server.measures import Total, add_totals


class Totals:
    def __init__(self) -> None:
        # Pairs of a sum and a count.
        self._parts: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, name: str, values: torch.Tensor, where: torch.Tensor | None = None) -> None:
        values = values.detach().float()
        counted = torch.ones_like(values, dtype=torch.bool) if where is None else where
        self._parts[name].append(torch.stack([values.where(counted, 0).sum(), counted.sum()]))

    def over_ranks(self) -> dict[str, Total]:
        ours = {name: torch.stack(parts).double().sum(dim=0).tolist() for name, parts in self._parts.items()}
        totals: dict[str, Total] = {}
        for rank in sharding.from_all(ours):
            add_totals(totals, {name: Total(total, int(size)) for name, (total, size) in rank.items()})
        return totals
