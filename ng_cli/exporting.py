"""`ng_export`: write a dataset of saved rollouts, and say what went into it."""

import logging
from pathlib import Path

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from rollmesh.collect.export import export

logger = logging.getLogger(__name__)


async def export_and_report(source: Path, config: MeshConfig, terminal: Terminal) -> int:
    exported = await export(source, config)
    terminal.table(("", ""), [*exported.counts.items(), ("File", exported.path)], header=False)
    if exported.unfinished:
        fix = 'pass "+export.terminations=[completed]" to leave such rollouts out'
        logger.warning("%d of the replies to imitate were ended by a limit; %s", exported.unfinished, fix)
    return 0
