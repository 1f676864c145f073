"""`ng_export`: write a dataset of saved rollouts, and say what went into it."""

from pathlib import Path

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from rollmesh.collect.export import export


async def export_and_report(source: Path, config: MeshConfig, terminal: Terminal) -> int:
    exported = await export(source, config)
    terminal.table(("", ""), [*exported.counts.items(), ("File", exported.path)], header=False)
    return 0
