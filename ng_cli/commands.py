"""The ng_* commands. Each imports what it needs only when it runs, so that none is slow to start."""

import dataclasses
import io
import sys
import textwrap
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ng_cli.command_line import CommandLine, is_override
from ng_core.config import settings
from ng_core.config.load import MeshConfig
from ng_core.protocol.errors import MeshError, ResumableError, RunError, UsageError
from ng_core.scrubbing import printable
from rollmesh import used_settings
from rollmesh.used_settings import COLLECTING, TRAINING, Group, names_in

if TYPE_CHECKING:
    from ng_cli.console import Terminal

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[+KEY=VALUE]...",
        show_default=False,
        help="A setting, a variable, or a server's field as in +math_agent.max_steps=4. ~KEY removes one.",
    ),
]
Version = Annotated[bool, typer.Option("--version", help="Show Rollmesh's version and exit.")]


def _command(
    summary: str, example: str, *groups: Group, also: Iterable[Group] = (), first: str = ""
) -> Callable[[Callable[[CommandLine], int]], typer.Typer]:
    """Make a program of a function. Its help lists `groups`, each a model of settings or one setting's name.

    It reads those of `also` too, and refuses any other. With `first`, it needs an argument that is no setting.
    """
    lines = []
    for name in names_in(groups):
        field = settings.Settings.model_fields[name]
        shown = isinstance(field.default, int | float | str | Path)
        default = f" [{str(field.default).lower()}]" if shown else ""
        line = f"  +{name:<25} {field.description}{default}"
        lines.append(textwrap.fill(line, _HELP_WIDTH, subsequent_indent=" " * 29, break_on_hyphens=False))
    # \b keeps a paragraph from being re-wrapped.
    listed = ["\b\nSettings:\n" + "\n".join(lines)] if lines else []
    text = "\n\n".join([summary, f"\b\nExample:\n  {example}", *listed, _EXIT_STATUS])

    def make(function: Callable[[CommandLine], int]) -> typer.Typer:
        app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

        usage = f"[OPTIONS] {first}".strip()

        @app.command(help=text, options_metavar=usage, context_settings={"help_option_names": ["-h", "--help"]})
        def main(arguments: Arguments = None, version: Version = False) -> None:
            if version:
                exit_with_version()
            given = arguments or []
            paths = [word for word in given if not is_override(word)][:1] if first else []
            if first and not paths:
                print(f"error: {first} is missing, as in: {example}", file=sys.stderr)
                raise typer.Exit(2)
            for path in paths:
                given.remove(path)
            used = names_in([*groups, *also, settings.LoadSettings, "log_level"])
            raise typer.Exit(function(CommandLine(function.__name__, paths, given, used)))

        return app

    return make


def exit_with_version() -> NoReturn:
    from importlib import metadata

    print(f"rollmesh {metadata.version('rollmesh')}")
    raise typer.Exit(0)


_HELP_WIDTH = 110
_EXIT_STATUS = "Exit status: 0 all done; 1 failed rollouts, or the run broke; 2 bad config or usage."


@_command(
    "Start every server and the head server, and keep them running until Ctrl-C.",
    'ng_run "+config_paths=[configs/quickstart.yaml]"',
    settings.ReloadSettings,
    settings.LoadSettings,
    settings.LaunchSettings,
)
def ng_run(line: CommandLine) -> int:
    from ng_cli.running import run

    return _execute(run, line, when_stopped=0)


@_command(
    "Start one server of a config, or its head server. They may start in any order, on any machine.",
    'ng_serve "+config_paths=[configs/quickstart.yaml]" +server=math_agent',
    settings.ServeSettings,
    settings.LoadSettings,
    settings.LaunchSettings,
)
def ng_serve(line: CommandLine) -> int:
    from ng_cli.serving import serve

    return serve_until_stopped(serve, line)


def serve_until_stopped(serve: Callable[[MeshConfig, "Terminal"], Coroutine[Any, Any, int]], line: CommandLine) -> int:
    return _execute(serve, line, when_stopped=0)


@_command(
    "Show the servers of the running mesh. Exits with 0 only if all are ready.",
    "ng_status +head_server.url=http://127.0.0.1:11000",
    settings.HeadAccess,
    also=[settings.LaunchSettings],
)
def ng_status(line: CommandLine) -> int:
    from ng_cli.status import status

    return _execute(status, line, may_attach=True, when_stopped=1)


@_command(
    "Run a dataset through an agent and save the scored rollouts. With +config_paths it starts the servers that it "
    "needs; without, it uses the running mesh. The same command again resumes.",
    'ng_collect_rollouts "+config_paths=[configs/quickstart.yaml]" +input_jsonl_fpath=tasks.jsonl +limit=16',
    *COLLECTING,
)
def ng_collect_rollouts(line: CommandLine) -> int:
    from ng_cli.collecting import collect

    return _execute(collect, line, may_attach=True, when_stopped=1)


@_command(
    "Start the config's trainer and the servers that it reaches, and follow the run. The same command again resumes. "
    "The trainer's other fields are set as in +trainer.learning_rate=1e-5.",
    'ng_train "+config_paths=[configs/train_quickstart.yaml]" +output_dir=results/first +seed=0',
    *TRAINING,
)
def ng_train(line: CommandLine) -> int:
    from ng_cli.training import train

    return _execute(train, line, when_stopped=1)


@_command(
    "Train or evaluate under each combination of the values that commas separate, and show a table. Each run gets a "
    "folder in +output_dir, by default results/sweep. It takes the settings of ng_train or of ng_collect_rollouts. "
    "The same command again resumes.",
    'ng_sweep "+config_paths=[configs/train_quickstart.yaml]" +trainer.learning_rate=1e-6,1e-5 +seed=0,1',
    settings.SweepSettings,
    "overwrite",
)
def ng_sweep(line: CommandLine) -> int:
    from ng_cli.sweeping import plan_of, sweep

    try:
        plan = plan_of(line)
    except UsageError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    config = dataclasses.replace(plan.example, scrub=plan.scrub)
    return _execute(partial(sweep, plan), line, config=config, when_stopped=1)


@_command(
    "Show rollouts files, training folders or sweeps in a web page, also while they are written. Several runs are "
    "overlaid and compared. Without a path, show the running mesh.",
    "ng_view results/rollouts.jsonl [results/other.jsonl ...]",
    settings.ViewSettings,
    settings.HeadAccess,
    also=[settings.LaunchSettings],
)
def ng_view(line: CommandLine) -> int:
    from ng_cli.viewer.command import view

    line = line.with_all_paths()
    return _execute(lambda config, terminal: view(config, terminal, line.paths), line, may_attach=True, when_stopped=0)


@_command(
    "Print the merged and resolved config without its secrets, and report every problem in it. The output loads as "
    "a config.",
    'ng_dump_config "+config_paths=[configs/quickstart.yaml]" +explain=true',
    "explain",
    settings.LoadSettings,
    also=[settings.Settings],
)
def ng_dump_config(line: CommandLine) -> int:
    from ng_core.config.dump import to_explained_yaml, to_yaml
    from ng_core.config.standalone import loadable_dump

    config = line.load()
    # Not `settings.explain`: a bad setting beside it leaves all of them at their defaults.
    explain = config.settings.explain or config.public.get("explain") is True
    if isinstance(sys.stdout, io.TextIOWrapper):  # YAML is UTF-8, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    shown = config.public if config.errors else loadable_dump(config)
    sys.stdout.write(to_explained_yaml(shown, config.tree) if explain else to_yaml(shown))
    sys.stdout.writelines(f"# {text}\n" for text in (config.placement.lines() if config.placement else ()))
    sys.stdout.flush()
    for spec in config.servers.values():
        for problem in spec.missing_extras:
            print(f"warning: {problem}", file=sys.stderr)
    return _report_problems(config)


@_command(
    "List the environments that are installed and can run here, each with the command that evaluates it. Words narrow "
    "the list.",
    "ng_list textarena chess",
    "nemo_gym_python",
)
def ng_list(line: CommandLine) -> int:
    from ng_cli.listing import list_environments

    line = line.with_all_paths()
    return _execute(partial(list_environments, line.paths), line, may_attach=True, when_stopped=1)


@_command(
    "Write a Compose file that runs each server of a config in a container of its own.",
    'ng_compose "+config_paths=[configs/quickstart.yaml]" +compose.gpus=true',
    settings.ComposeSettings,
    settings.LoadSettings,
    also=[settings.LaunchSettings],
)
def ng_compose(line: CommandLine) -> int:
    from ng_cli.compose.command import compose

    return _execute(lambda config, terminal: compose(config, terminal, line.overrides), line, when_stopped=1)


@_command(
    "Write a working environment, with a config, example rows and a test, into the folder NAME.",
    "ng_init my_env",
    first="NAME",
)
def ng_init(line: CommandLine) -> int:
    from ng_cli.starter.command import init

    return _execute(lambda _, terminal: init(line.paths[0], terminal), line, may_attach=True, when_stopped=1)


@_command(
    "Score saved rollouts again with the config's verifier, or the running mesh's, and show what changed. The policy "
    "is not called. For a collection, the tasks come from its dataset or from +input_jsonl_fpath, and the output goes "
    "to X_reverified.jsonl or to +output_jsonl_fpath. For a training run's folder or one of its episodes/ files, the "
    "changes are shown by step, and saved under its reviews/. The same command again resumes.",
    'ng_reverify results/rollouts.jsonl "+config_paths=[configs/quickstart.yaml]"',
    *used_settings.REVERIFYING,
    also=used_settings.ALSO_REVERIFYING,
    first="PATH",
)
def ng_reverify(line: CommandLine) -> int:
    from ng_cli.reverifying import reverify_and_compare

    return _execute(partial(reverify_and_compare, Path(line.paths[0])), line, may_attach=True, when_stopped=1)


@_command(
    "Have a judge model answer a question about a sample of each step of a training run, or of a rollouts file, and "
    "show the share of yes with its error. +seed draws another sample. The same command again resumes.",
    'ng_audit results/first "+config_paths=[judge.yaml]" "+audit.question=Did it hard-code the tests?"',
    *used_settings.AUDITING,
    also=used_settings.ALSO_AUDITING,
    first="PATH",
)
def ng_audit(line: CommandLine) -> int:
    from ng_cli.reviewing import audit_by_step

    return _execute(partial(audit_by_step, Path(line.paths[0])), line, may_attach=True, when_stopped=1)


@_command(
    "Turn scored rollouts into chat-format data for TRL: examples for SFT, or preference pairs. Or choose the "
    "dataset's own rows by their pass rate. The output goes to X_sft.jsonl, X_preference.jsonl or X_tasks.jsonl, or to "
    "+output_jsonl_fpath.",
    "ng_export results/rollouts.jsonl +export.format=preference",
    *used_settings.EXPORTING,
    also=used_settings.ALSO_EXPORTING,
    first="X.jsonl",
)
def ng_export(line: CommandLine) -> int:
    from ng_cli.exporting import export_and_report

    return _execute(partial(export_and_report, Path(line.paths[0])), line, may_attach=True, when_stopped=1)


@_command(
    "Compare two runs task by task, and give the difference B less A with its error. Each is a rollouts file, or a "
    "training run's folder or validation file. Training runs are compared on their held-out tasks.",
    "ng_compare results/before.jsonl results/after.jsonl +by=difficulty",
    settings.CompareSettings,
    also=["max_body_bytes"],
    first="A B",
)
def ng_compare(line: CommandLine) -> int:
    from ng_cli.comparing import compare_and_report

    line = line.with_all_paths()
    config = line.load(may_attach=True)
    return _report_problems(config) or compare_and_report(line.paths, config)


def _report_problems(config: MeshConfig) -> int:
    for problem in config.problems:
        print(printable(config.scrub(str(problem))), file=sys.stderr)
    return 2 if config.errors else 0


def _execute(
    command: Callable[[MeshConfig, "Terminal"], Coroutine[Any, Any, int]],
    line: CommandLine,
    *,
    may_attach: bool = False,
    config: MeshConfig | None = None,
    when_stopped: int,
) -> int:
    """Run a command until it ends or a signal stops it, and turn its errors into a message and a status."""
    config = config or line.load(may_attach=may_attach)
    if _report_problems(config):
        return 2

    import asyncio
    import signal

    import uvloop

    from ng_cli.console import Terminal

    terminal = Terminal(config.scrub, config.settings.log_level, line.how_to_resume(config))

    async def stoppable() -> int:
        task = asyncio.create_task(command(config, terminal))

        def stop(number: int) -> None:
            # A wrapper may pass on the SIGTERM that we got too. Only Ctrl-C breaks off a stop that is under way.
            if number == signal.SIGINT or not task.cancelling():
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([task])
        return when_stopped if task.cancelled() else task.result()

    try:
        return uvloop.run(stoppable())
    except (UsageError, RunError, MeshError) as error:
        terminal.note(f"error: {error}", "red")
        if isinstance(error, ResumableError):
            terminal.note(terminal.how_to_resume)
        return 2 if isinstance(error, UsageError) else 1
