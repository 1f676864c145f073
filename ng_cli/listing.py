"""`ng_list`: the environments that run here, and what keeps the others from running."""

import asyncio

from ng_cli.console import Terminal
from ng_core.config.load import MeshConfig
from ng_core.protocol.errors import UsageError, did_you_mean
from rollmesh.catalogue import Listed, installed_environments


async def list_environments(words: list[str], config: MeshConfig, terminal: Terminal) -> int:
    installed = []
    for listed in installed_environments(config.settings.nemo_gym_python):
        installed.append(listed)
        await asyncio.sleep(0)  # Lets Ctrl-C through.
    found = [listed for listed in installed if all(word.lower() in _title(listed).lower() for word in words)]
    if not found:
        hint = did_you_mean(words[-1], [listed.name or listed.catalogue for listed in installed])
        raise UsageError(f"no environment's name has '{' '.join(words)}' in it{hint}")
    width = max(len(_title(listed)) for listed in found)
    runnable = [listed for listed in found if listed.command]
    for listed in runnable:
        terminal.say(f"{_title(listed):{width}}  {listed.command}")
    if waiting := [listed for listed in found if listed.obstacle]:
        terminal.say("\nNot ready:" if runnable else "Not ready:")
    for listed in waiting:
        terminal.say(f"{_title(listed):{width}}  {listed.obstacle}")
    terminal.note(f"\n{len(runnable)} can run here.")
    return 0


def _title(listed: Listed) -> str:
    return f"{listed.catalogue}/{listed.name}" if listed.name else listed.catalogue
