"""A sandbox's shells, and the ending of what they have started."""

import asyncio
import re
from collections import defaultdict

from resources_servers.hosting.sandbox_wire import Command, Outcome, broken
from resources_servers.sandbox.box import Box
from resources_servers.sandbox.shell import PATIENCE, Shell

_LIST = "for p in /proc/[0-9]*; do read -r -d '' s <$p/stat; echo \"${s//$'\\n'}\"; s=; done 2>/dev/null"
_PROCESS = re.compile(r"^(\d+) \(.*\) ([^Z]) (\d+) ", re.MULTILINE)
# Prints the processes whose only job is to keep a container up, as most tasks' Compose files start one.
_LIST_IDLE = """for p in /proc/[0-9]*; do
    words=; while read -r -d '' word; do words+=" $word"; done <$p/cmdline
    case ${words#*sh -c} in ' sleep infinity' | ' tail -f /dev/null') echo ${p#/proc/};; esac
done 2>/dev/null"""
_MAX_ROUNDS = 50
_RECOVERY_SECONDS = 5


class Shells:
    """A keeper shell lists and signals processes. It uses built-ins only, so it works when nothing more can fork."""

    def __init__(self, box: Box) -> None:
        self._box = box
        self._keeper: Shell | None = None
        self._by_name: dict[str, Shell] = {}
        # Those that have ended too: their output is drained, or a service that writes to it would die.
        self._all: list[Shell] = []
        self._before: dict[str, set[int]] = {}
        self._interruptions: dict[str, asyncio.Future[None]] = defaultdict(asyncio.Future)

    async def run(self, order: Command) -> Outcome:
        shell = self._by_name.get(order.shell)
        if shell is None or shell.ended:
            self._before.setdefault(order.shell, await self._pids())
            shell = self._by_name[order.shell] = await self._open(order.user, None, bashrc=order.bashrc)
        before = await self._pids()
        interruption = self._interruptions[order.shell]
        try:
            status = await shell.run(order.command, order.timeout, order.max_output_bytes, interruption)
        except asyncio.CancelledError:
            shell.give_up()
            raise
        finally:
            del self._interruptions[order.shell]
        if status is None:
            await self._keep(f"kill -USR1 {shell.pid}")
            await self._kill_new(before, shell.pid, spare_orphans=interruption.done())
            if not await shell.answers(_RECOVERY_SECONDS):
                await self._keep(f"kill -STOP {shell.pid}")
                await self._kill_new(before - {shell.pid}, shell.pid)
                await self._end(shell)
        if shell.ended:
            await self._box.require_present()
        return shell.outcome(status)

    def interrupt(self, name: str) -> None:
        """End the shell's command, or else its next one, as if its time were up. Services that it has left stay."""
        if not self._interruptions[name].done():
            self._interruptions[name].set_result(None)

    async def end(self, name: str, keep_processes: bool) -> None:
        if shell := self._by_name.pop(name, None):
            await self._end(shell)
            before = self._before.pop(name)
            if not keep_processes:
                await self._kill_new(before, shell.pid)

    async def has_services(self) -> bool:
        """Whether anything runs besides the first process, our shells and what only idles."""
        running = {int(pid) for pid, _, _ in _PROCESS.findall(await self._keep(_LIST))}
        others = running - {1} - {pid for shell in self._all for pid in (shell.pid, shell.parent)}
        return bool(others and others - set(map(int, re.findall(r"\d+", await self._keep(_LIST_IDLE)))))

    def close(self) -> None:
        for shell in self._all:
            shell.close()

    async def _open(self, user: str | None, workdir: str | None, *, bashrc: bool = False) -> Shell:
        shell = await Shell.open(self._box, user, workdir, bashrc=bashrc)
        self._all.append(shell)
        return shell

    async def _end(self, shell: Shell) -> None:
        if not shell.ended:
            await self._keep(f"kill -KILL {shell.pid}")
            shell.give_up()

    async def _keep(self, command: str) -> str:
        for _ in range(2):
            if self._keeper is None or self._keeper.ended:
                self._keeper = await self._open("0", "/")
            outcome = self._keeper.outcome(await self._keeper.run(command, PATIENCE, 2**22))
            if outcome.exit_code is None:
                break
            if not outcome.shell_ended:
                return outcome.output
        raise broken("the sandbox does not answer")

    async def _pids(self) -> set[int]:
        return set(map(int, re.findall(r"\d+", await self._keep("echo /proc/[0-9]*"))))

    async def _kill_new(self, before: set[int], shell: int, *, spare_orphans: bool = False) -> None:
        """Spare what earlier services have started. Stop all first, so that none goes on to its next command."""
        doomed: set[int] = set()
        roots = (shell,) if spare_orphans else (0, 1, shell)
        for _ in range(_MAX_ROUNDS):
            parents = {int(pid): int(parent) for pid, _, parent in _PROCESS.findall(await self._keep(_LIST))}
            assert self._keeper
            old = before | {self._keeper.pid, parents.get(self._keeper.pid, 1)}
            found = {pid for pid in parents.keys() - old if _first_old(pid, parents, old) in roots}
            if found <= doomed:
                break
            doomed |= found
            await self._keep(f"kill -STOP {' '.join(map(str, found))}")
        if doomed:
            await self._keep(f"kill -KILL {' '.join(map(str, doomed))}")
        # A shell that was opened later is among them. Its next command must not depend on how soon it dies.
        for other in self._by_name.values():
            if other.pid in doomed:
                other.give_up()


def _first_old(pid: int, parents: dict[int, int], old: set[int]) -> int:
    for _ in parents:
        if (pid := parents.get(pid, 0)) in old or not pid:
            return pid
    return 0
