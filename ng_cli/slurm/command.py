"""`ng_slurm`: check the command's config before it waits in a queue, and hand its script to sbatch."""

import shutil
import subprocess
import sys

from ng_cli.command_line import is_override
from ng_cli.slurm.script import LAUNCHING, Submission
from ng_core.config.cluster import GROUPS_PATH
from ng_core.config.load import MeshConfig, load_config
from ng_core.config.overrides import Override
from ng_core.protocol.errors import UsageError
from rollmesh.sweeping.grid import combinations_of, split_arguments


def submit(words: list[str], *, seconds_to_save: int | None, dry_run: bool) -> int:
    submission = Submission.of(words)
    script = submission.script(sys.executable, seconds_to_save)
    _check(submission)
    if dry_run:
        sys.stdout.write(script)
        return 0
    if not shutil.which("sbatch"):
        raise UsageError("there is no sbatch on PATH; run this on a Slurm cluster, or see the script with --dry-run")
    return subprocess.run(["sbatch"], input=script, text=True).returncode


def _check(submission: Submission) -> None:
    config = _config_of(submission)
    if any(config.scrub(word) != word for word in submission.arguments):
        raise UsageError("an argument holds a secret, and Slurm keeps the script; set it in env.yaml or a variable")
    # This machine need not have the job's GPUs or know its nodes, so only the job can check a placement.
    errors = [p for p in config.errors if "component_placement" not in p.path and p.path != GROUPS_PATH]
    if errors:
        raise UsageError(config.scrub("\n".join(str(problem).removeprefix("error: ") for problem in errors)))
    if config.settings.cluster.ray_address and submission.program in LAUNCHING:
        raise UsageError("cluster.ray_address names another cluster, but a job runs on its own nodes; leave it out")


def _config_of(submission: Submission) -> MeshConfig:
    """Of a sweep, it is the first run's."""
    settings = [word for word in submission.arguments if is_override(word)]
    swept: list[Override] = []
    if submission.program == "ng_sweep":
        settings, grid = split_arguments(settings)
        swept = combinations_of(grid)[0].overrides()
    starts_a_trainer = submission.program in ("ng_train", "ng_sweep", "ng_run")
    samples = submission.program not in ("ng_reverify", "ng_audit")
    return load_config([*settings, *swept], may_attach=not starts_a_trainer, samples=samples)
