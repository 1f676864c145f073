"""The `ng_convert` program. It reads no config, so it takes options and not settings."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from ng_cli.commands import Version, exit_with_version
from ng_core.atomic import draft_of
from ng_core.modeling.source import ModelSource
from ng_core.protocol.errors import UsageError
from ng_core.scrubbing import printable

ng_convert = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@ng_convert.command(context_settings={"help_option_names": ["-h", "--help"]})
def main(
    source: Annotated[
        str | None, typer.Argument(help="A Hugging Face model's name or folder, or a Megatron checkpoint's folder.")
    ] = None,
    destination: Annotated[Path | None, typer.Argument(help="A new folder, for the other format.")] = None,
    like: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="For a Megatron checkpoint that ng_convert did not write: the Hugging Face model whose config and "
            "tokenizer belong to it.",
        ),
    ] = None,
    version: Version = False,
) -> None:
    """Convert a Hugging Face model to Megatron's torch_dist format, or back. It needs no GPU. Training with
    trainer.backend=megatron needs neither: this is for other Megatron programs.

    \b
    Example:
      ng_convert results/first/final megatron_model
    """
    if version:
        exit_with_version()
    try:
        if not (source and destination):
            raise UsageError("name a source and a destination, as in: ng_convert results/first/final megatron_model")
        kind = _convert(source, destination, like)
    except (UsageError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, UsageError) else 1) from None
    print(f"Wrote {kind} to {printable(str(destination))}")


def _convert(source: str, destination: Path, like: str | None) -> str:
    if os.path.lexists(destination) and not (destination.is_dir() and not any(destination.iterdir())):
        raise UsageError(f"{destination} exists; name a new folder")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise UsageError('it needs torch and transformers: pip install "rollmesh[local]"')
    from trainer_server.backends.megatron import converting
    from trainer_server.weight_sync.files import writing_to

    checkpoint = converting.checkpoint_in(Path(source))
    if like and not checkpoint:
        raise UsageError(f"--like is for a Megatron checkpoint, and {source} is none")
    if not checkpoint and Path(source).is_dir() and not Path(source, "config.json").exists():
        raise UsageError(f"{source} has no config.json; of a training run, name its final/ or one of its checkpoints")
    if checkpoint and like and (checkpoint.parent / "config.json").is_file():
        converting.require_alike(ModelSource(str(checkpoint.parent)), ModelSource(like))
    destination = destination.resolve()
    draft = draft_of(destination)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        with writing_to(destination):
            if checkpoint:
                converting.to_hugging_face(checkpoint, ModelSource(like or _own_config(checkpoint)), draft)
            else:
                converting.to_megatron(ModelSource(source), draft)
        draft.rename(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return "a Hugging Face model" if checkpoint else "a Megatron checkpoint"


def _own_config(checkpoint: Path) -> str:
    if not (checkpoint.parent / "config.json").is_file():
        raise UsageError(f"{checkpoint} does not say what model it is; name its Hugging Face model with --like")
    return str(checkpoint.parent)
