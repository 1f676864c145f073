"""A bash that lives from command to command. It needs no terminal, and nothing in the sandbox but bash."""

import asyncio
import re
import secrets
from collections import defaultdict
from typing import Any

from resources_servers.hosting.sandbox_wire import Outcome, broken
from resources_servers.sandbox.box import Box, Pipes

# Long, because a slow answer is blamed on what runs in the sandbox.
PATIENCE = 60
# Output is read no faster, so that a flood costs other sandboxes little.
_BYTES_A_SECOND = 32 * 2**20
# Interactive, because only then does SIGINT drop a whole command line and spare the shell. Prompts go nowhere, and
# output to descriptor 99. The outer bash keeps that open for services that outlive the shell, and discards input.
_START = "read -r _; bash {rc} --noediting -i 99>&1 >/dev/null 2>&1; "
_START += 'printf "\\0$0 end %d\\n" $?; while read -r _; do :; done'
# Bash ignores a SIGINT that its child did not die of, but runs a trap as soon as the child is gone.
_PREPARE = "\nset +H +o history; unset TMOUT PROMPT_COMMAND; trap 'kill -INT $$' USR1\n"
# What it says when a signal ends a command.
_NO_TERMINAL = re.compile(rb"bash: \[\d+: \d+ \(\d+\)\] tcsetattr: .*\n")


class Output:
    """Keeps the head and the tail."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._kept = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self.limit) > 0:
            del self._kept[self.limit // 2 : self.limit // 2 + excess]
            self._dropped += excess

    def take(self) -> str:
        if self._dropped:
            self._kept[self.limit // 2 : self.limit // 2] = b"\n[%d bytes omitted]\n" % self._dropped
        text = self._kept.decode(errors="replace")
        self._kept = bytearray()
        self._dropped = 0
        return text


class Shell:
    """It reports between its output, in marks that hold a secret and a zero byte, which no echo of a command has."""

    pid: int
    # Of the outer bash.
    parent: int

    def __init__(self, pipes: Pipes, secret: str) -> None:
        self._pipes = pipes
        self._secret = secret
        self._output = Output(10_000)
        self._serial = 0
        self._marks: dict[str, asyncio.Future[int]] = defaultdict(asyncio.Future)
        self._end = self._marks["end"]
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, box: Box, user: str | None, workdir: str | None, *, bashrc: bool = False) -> "Shell":
        # A leading digit would join the escape of the zero byte.
        secret = f"m{secrets.token_hex(12)}"
        start = _START.format(rc="" if bashrc else "--norc")
        shell = cls(await box.spawn(["bash", "-c", start, secret], user, workdir), secret)
        try:
            if (pid := await shell._report(_PREPARE, "$$", PATIENCE)) is None:
                raise broken(f"no shell starts in the sandbox: {shell._output.take()[:500]}")
            shell.parent = await shell._report("", "$PPID", PATIENCE) or pid
        except BaseException:
            shell.close()
            raise
        shell.pid = pid
        return shell

    @property
    def ended(self) -> bool:
        return self._end.done()

    async def run(
        self, command: str, timeout: float, max_output_bytes: int, interruption: asyncio.Future[None] | None = None
    ) -> int | None:
        """The exit status, or None if the command is still running. One line holds it all, so none runs in part."""
        self._output.limit = max_output_bytes
        escaped = re.sub(rb"[^ -&(-\[\]-~]", lambda byte: b"\\x%02x" % byte[0][0], command.encode(errors="replace"))
        line = f"builtin eval $'{escaped.decode()}' </dev/null >&99 2>&99 99>&-\n"
        status = await self._report(line, "$?", timeout, interruption)
        return self._end.result() if status is None and self.ended else status

    async def answers(self, timeout: float) -> bool:
        # A signal that came late swallows a line.
        return await self._report("\n:\n:\n", "0", timeout) is not None

    def outcome(self, exit_code: int | None) -> Outcome:
        return Outcome(output=self._output.take(), exit_code=exit_code, shell_ended=self.ended)

    def give_up(self) -> None:
        if not self.ended:
            self._end.set_result(137)

    def close(self) -> None:
        self.give_up()
        self._reading.cancel()
        self._pipes.close()

    async def _report(
        self, lines: str, value: str, timeout: float, interruption: asyncio.Future[None] | None = None
    ) -> int | None:
        self._serial += 1
        name = f"n{self._serial}"
        mark = self._marks[name]
        report = f"builtin printf '\\0{self._secret} {name} %d\\n' {value} >&99; builtin set +e\n"
        self._pipes.write((lines + report).encode())
        endings: list[asyncio.Future[Any]] = [mark, self._end, *filter(None, [interruption])]
        await asyncio.wait(endings, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        del self._marks[name]
        return mark.result() if mark.done() else None

    async def _read(self) -> None:
        pattern = re.compile(rb"\0%s (\w{1,12}) (\d{1,10})\n" % self._secret.encode())
        held = b""
        try:
            while chunk := await self._pipes.read():
                held = _NO_TERMINAL.sub(b"", held + chunk)
                while found := pattern.search(held):
                    self._output.add(held[: found.start()])
                    held = held[found.end() :]
                    mark = self._marks.get(found[1].decode())
                    if mark and not mark.done():
                        mark.set_result(int(found[2]))
                # The end may be the start of a mark.
                start = held.rfind(b"\0", -64)
                cut = start if start >= 0 else len(held)
                self._output.add(held[:cut])
                held = held[cut:]
                await asyncio.sleep(len(chunk) / _BYTES_A_SECOND if len(chunk) > 1024 else 0)
        finally:
            self.give_up()
