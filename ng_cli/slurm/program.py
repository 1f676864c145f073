"""The `ng_slurm` program. Unlike the other commands, it takes options, most of which are sbatch's."""

import sys
from typing import Annotated

import typer

from ng_cli.commands import Version, exit_with_version
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import printable

ng_slurm = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@ng_slurm.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": True})
def main(
    words: Annotated[list[str] | None, typer.Argument(metavar="[SBATCH OPTION]... COMMAND [+KEY=VALUE]...")] = None,
    seconds_to_save: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="How long before the time limit the run saves. Unset, it is 300, or a quarter of a short --time.",
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the batch script, and submit nothing.")] = False,
    version: Version = False,
) -> None:
    """Submit a command as a Slurm job. On several nodes it runs on a Ray cluster that the job starts. At its time
    limit or a pre-emption it saves, is requeued, and goes on.

    \b
    Example:
      ng_slurm --nodes=2 --gpus-per-node=8 --time=4:00:00 ng_train "+config_paths=[my_run.yaml]"
    """
    from ng_cli.slurm.command import submit

    if version:
        exit_with_version()
    try:
        raise typer.Exit(submit(words or [], seconds_to_save=seconds_to_save, dry_run=dry_run))
    except UsageError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
