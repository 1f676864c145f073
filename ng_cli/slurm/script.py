"""The batch script for one of our commands, from the words that `ng_slurm` was given. No I/O."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ng_core.config.secrets import is_secret_name
from ng_core.protocol.errors import UsageError

# These start servers, and so can spread them over several nodes.
LAUNCHING = ("ng_train", "ng_sweep", "ng_collect_rollouts", "ng_reverify", "ng_audit", "ng_run")
_PROGRAMS = (*LAUNCHING, "ng_export", "ng_compare", "ng_dump_config", "ng_serve", "ng_view")
_SECONDS_TO_SAVE = 300
_REFUSED = {
    ("--signal",): "the job needs --signal for itself; say how early it comes with --seconds-to-save",
    ("--array", "-a"): "the jobs of an --array would all write the same run; use ng_sweep",
    ("--chdir", "-D"): "the config is checked in this folder; instead of --chdir, submit from the other one",
}
_EXPORTED = re.compile(r"(?<=[=, ])(\w+)=")
_TIME_OPTION = re.compile(r"(?:^| )(?:--time[= ]|-t ?)(\S+)")
_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")


@dataclass(frozen=True)
class Submission:
    sbatch_options: list[str]
    program: str
    arguments: list[str]

    @classmethod
    def of(cls, words: Sequence[str]) -> "Submission":
        """The words before the command are sbatch's."""
        start = next((index for index, word in enumerate(words) if word in _PROGRAMS), None)
        if start is None:
            raise UsageError(f"name the command to run after sbatch's options: one of {', '.join(_PROGRAMS)}")
        options = list(words[:start])
        for index, option in enumerate(options):
            if not option.isprintable():
                raise UsageError(f"an option for sbatch has a line break or a control character: {option!r}")
            if option.startswith("+") or (index == 0 and not option.startswith("-")):
                raise UsageError(f"{option} is no option of sbatch; settings go after {words[start]}")
            if reason := next((why for starts, why in _REFUSED.items() if option.startswith(starts)), None):
                raise UsageError(reason)
        for name in _EXPORTED.findall(" ".join(options)):
            if is_secret_name(name, variable=True):
                raise UsageError(f"Slurm keeps the script, so set {name} in your shell; the job has your variables")
        return cls(options, words[start], list(words[start + 1 :]))

    def script(self, python: str, seconds_to_save: int | None) -> str:
        lead = self._seconds_before_the_limit(seconds_to_save)
        directives = [f"--job-name={self.program} --requeue --open-mode=append --signal=B:USR1@{lead}"]
        # sbatch takes the last of two values, so these win.
        if self.sbatch_options:
            directives.append(shlex.join(self.sbatch_options))
        command = [python, "-P", "-m", "ng_cli.slurm.job", self.program, *self.arguments]
        return "\n".join(["#!/bin/sh", *(f"#SBATCH {line}" for line in directives), f"exec {shlex.join(command)}", ""])

    def _seconds_before_the_limit(self, wanted: int | None) -> int:
        times = _TIME_OPTION.findall(" ".join(self.sbatch_options))
        limit = seconds_in(times[-1]) if times else None
        if not limit:
            return wanted or _SECONDS_TO_SAVE
        if wanted and wanted > limit / 2:
            raise UsageError(f"--seconds-to-save is over half of --time={times[-1]}, which leaves too little to work")
        return wanted or min(_SECONDS_TO_SAVE, limit // 4)


def seconds_in(time: str) -> int | None:
    """Read a time limit as Slurm writes it. Return None for any other text, such as `UNLIMITED`."""
    if not (match := _TIME.fullmatch(time)):
        return None
    numbers = list(map(int, match[2].split(":")))
    starts_with_hours = match[1] is not None or len(numbers) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    return int(match[1] or 0) * 86400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))
