"""What a part of the benchmark reports, and its table."""

from dataclasses import dataclass

from rich.table import Table

from benchmarks.products import PEER, ROLLMESH


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    decimals: int
    more_is_better: bool = False

    def __str__(self) -> str:
        return f"{self.value:,.{self.decimals}f}"


def table(title: str, caption: str, ours: list[Figure], theirs: list[Figure] | None = None) -> Table:
    result, peers = Table("", title=title, caption=caption, min_width=76), {f.label: f for f in theirs or ()}
    for heading in [ROLLMESH.name, PEER.name, "Times better"] if theirs else [ROLLMESH.name]:
        result.add_column(heading, justify="right")
    for our in ours:
        cells = [our.label, str(our)]
        if their := peers.get(our.label):
            more, less = (our, their) if our.more_is_better else (their, our)
            cells += [str(their), f"{more.value / less.value:.1f}" if less.value else "-"]
        result.add_row(*cells)
    return result
