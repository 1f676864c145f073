"""Top-level keys that are not servers. A file may hold those of any command."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, SecretStr

from ng_core.config.cluster_settings import ClusterSettings
from ng_core.config.command_options import (
    AuditOptions,
    CompareOptions,
    ComposeOptions,
    DumpNotes,
    ExportOptions,
    ViewerOptions,
)
from ng_core.config.schema import Count, Host, Port, Positive, Section, Url, Whole
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import MAX_BODY_BYTES, MAX_NESTING
from ng_core.protocol.responses import ResponsesParams

LOOPBACK = "127.0.0.1"


def _expanded(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError("can't hold a NUL character")
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError("starts with ~ but with no user's home folder; write ~/ for your own") from None


OutputPath = Annotated[Path, AfterValidator(_expanded)]


class HeadSettings(Section):
    host: Host | None = Field(default=None, description="The address to bind. Unset, it is `default_host`.")
    port: Port = Field(
        default=11000, description="The port that it listens on, and where clients look for it. 0 takes a free one."
    )
    url: Url | None = Field(
        default=None, description="Where clients and other machines find it. Unset, they use its host and port."
    )
    gateway: bool = Field(
        default=False,
        description="Whether the servers' addresses hold only for callers that use `url`, as in containers. Other "
        "callers are then given the agents' published ports, and reach the rest through the head.",
    )


class LoadSettings(Section):
    """These settings say how the config itself is read."""

    config_paths: list[str] = Field(
        default_factory=list,
        description="The YAML files to merge, weakest first. In a file, it lists that file's includes.",
    )
    import_paths: list[str] = Field(
        default_factory=list,
        description="Folders in which the servers look first for the modules that your code imports.",
    )
    nemo_gym_python: str | None = Field(
        default=None,
        description="An interpreter that has NeMo Gym installed. Paths of configs and datasets are then found in its "
        "package too, and the resources servers in those configs are NeMo Gym's own.",
    )
    max_config_bytes: Count = Field(
        default=4 * 1024 * 1024,
        description="The most bytes in a config file, with its aliases expanded, and in what all interpolations yield. "
        "It takes effect on the command line only.",
    )
    max_nesting: Annotated[Count, Field(le=200)] = Field(
        default=MAX_NESTING,
        description="The deepest nesting of a config, a request body or a dataset row. For config files, set it on the "
        "command line.",
    )


class HeadAccess(Section):
    """These settings say where a mesh's head server is, and what opens it."""

    head_server: HeadSettings = Field(
        default_factory=HeadSettings,
        description="Where the head server is: its `.host`, `.port`, `.url` and `.gateway`.",
    )
    mesh_token: SecretStr | None = Field(
        default=None,
        description="The token that other users and machines need. Unset, it is `NG_MESH_TOKEN`, else one that is "
        "generated and kept in `~/.config/rollmesh`.",
    )


class LaunchSettings(HeadAccess):
    """These settings say how servers are started and kept running."""

    launcher: Literal["local", "ray"] = Field(
        default="local",
        description="`local` starts the servers on this machine, and `ray` on a Ray cluster. `ng_serve` always starts "
        "its server on its own machine.",
    )
    cluster: ClusterSettings = Field(
        default_factory=ClusterSettings,
        description="The machines and GPUs: `.component_placement`, `.n_nodes`, `.n_gpus_per_node`, `.node_groups` "
        "and `.ray_address`.",
    )
    default_host: Host = Field(default=LOOPBACK, description="The address that servers bind unless they set `host`.")
    output_dir: OutputPath = Field(
        default=Path("results"), description="The folder for logs, rollouts or a training run."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())] = (
        Field(default="info", description="The least level that is logged: `debug`, `info`, `warning` or `error`.")
    )
    max_body_bytes: Count = Field(
        default=MAX_BODY_BYTES, description="The most bytes in a request body or a dataset row."
    )
    max_restarts: int = Field(
        default=5,
        ge=0,
        description="How often in a row a server may be restarted without staying up for ten seconds or taking a call. "
        "One more death stops the mesh.",
    )
    startup_timeout: Positive = Field(default=1800, description="Seconds that a server may take to become ready.")
    unresponsive_timeout: Positive = Field(
        default=60,
        description="Seconds that a server's event loop may be silent before the server is killed and restarted.",
    )
    unreachable_timeout: Positive = Field(
        default=60,
        description="Seconds that a call waits for a server to come back before the run stops. Under Ray it waits 90 "
        "more.",
    )


class ReloadSettings(Section):
    reload: bool = Field(
        default=False,
        description="Restarts a server when its Python file is saved. It is refused with `launcher: ray`.",
    )


class ServeSettings(Section):
    server: str | None = Field(
        default=None, description="The key of the server to start, or `head_server`. `ng_serve` needs it."
    )


class SweepSettings(Section):
    sweep_mode: Literal["train", "evaluate"] | None = Field(
        default=None, description="What each run does: `train` or `evaluate`. Unset, it trains if there is a trainer."
    )


class DumpSettings(Section):
    explain: bool = Field(default=False, description="Shows the file and line that set each value.")
    from_dump: DumpNotes = Field(
        default_factory=DumpNotes,
        description="What `ng_dump_config` adds so that its output loads: `.variables` and `.masked`.",
    )


class ComposeSettings(Section):
    compose: ComposeOptions = Field(
        default_factory=ComposeOptions,
        description="What to write: `.file`, `.gpus`, `.user`, `.workdir`, `.build_context` and `.engine_image`.",
    )


class ViewSettings(Section):
    viewer: ViewerOptions = Field(
        default_factory=ViewerOptions, description="How to serve the page: `.port`, `.open` and `.tokenizer`."
    )


class RunSettings(Section):
    """These settings apply to a collection and to a training run alike."""

    agent_name: str | None = Field(
        default=None,
        description="The key of the agent. Unset, it is the only agent, or in a collection the one that each row "
        "names.",
    )
    num_samples_in_parallel: Count = Field(default=256, description="Rollouts at once.")
    responses_create_params: ResponsesParams = Field(
        default_factory=ResponsesParams,
        description="Request parameters that replace those of every row, as in "
        "`+responses_create_params.temperature=0.7`.",
    )
    seed: int | None = Field(
        default=None,
        description="Gives each rollout its own fixed seed, and fixes the order of training. Only "
        "`transformers_model`, `vllm_model` with a tokenizer and `action_model` sample by it. Unset, a collection's "
        "samples are not fixed.",
    )
    max_attempts: Count = Field(
        default=5, description="Tries at a rollout that meets a passing fault, before it counts as failed."
    )
    max_copy_bytes: Whole = Field(
        default=64 * 1024 * 1024,
        description="The most bytes of datasets and other data that a run copies along with your code. What is larger "
        "stays where it is.",
    )
    overwrite: bool = Field(default=False, description="Discards the run that is at the output path, and starts again.")


class PassSettings(Section):
    """This setting says which rollouts count as passed."""

    pass_reward: FiniteFloat | None = Field(
        default=None,
        description="The least reward that passes, for pass@k and for an export. Unset, it is 1, and no pass@k is "
        "reported if the best reward lies between 0 and 1, or if a simulator's returns go above 1.",
    )


class SliceSettings(Section):
    """This setting divides a summary or a comparison."""

    by: Annotated[str, Field(min_length=1)] | None = Field(
        default=None,
        description="A column, such as `difficulty` or `meta.level`, for each of whose values the figures are given "
        "too. Unset, they are only for all tasks together.",
    )


class CompareSettings(SliceSettings):
    compare: CompareOptions = Field(
        default_factory=CompareOptions,
        description="What to compare and how to print it: `.metric`, `.step` and `.format` (`table` or `json`).",
    )


class CollectSettings(RunSettings, PassSettings, SliceSettings):
    input_jsonl_fpath: str | None = Field(
        default=None,
        description="The dataset: a JSONL, JSON, CSV or Parquet file, a folder or a Hugging Face name. Unset, it is "
        "the agent's validation, else benchmark, else example dataset.",
    )
    output_jsonl_fpath: OutputPath | None = Field(
        default=None,
        description="The file for the scored rollouts; the run's other files go beside it. Unset, it is "
        "`rollouts.jsonl` in `output_dir`.",
    )
    limit: Count | None = Field(
        default=None, description="How many rows to use, counted before repeats. Unset, all are used."
    )
    num_repeats: Count | None = Field(
        default=None,
        description="Rollouts for each row. Unset, it is 1, or the `num_repeats` of the agent's dataset if that is the "
        "input.",
    )
    max_cost: Positive | None = Field(
        default=None,
        description="Stops the run once it has cost this many dollars in all; raise it to go on. Every model needs "
        "`prices`. Unset, there is no limit.",
    )
    max_consecutive_failures: Count = Field(
        default=50,
        description="Starts no more rollouts once this many in a row have met an outage, or have failed before any was "
        "scored.",
    )
    resume_from_cache: bool = Field(
        default=True, description="With false, a run that is at the output path is refused instead of resumed."
    )


class ExportSettings(PassSettings):
    export: ExportOptions = Field(
        default_factory=ExportOptions,
        description="What to export: `.format` (`sft`, `preference` or `tasks`), `.min_reward` and `.terminations`, or "
        "for tasks `.pass_rate` and `.part`.",
    )


class AuditSettings(Section):
    audit: AuditOptions = Field(
        default_factory=AuditOptions,
        description="What to ask: `.question`, `.judge`, `.sample_size`, `.responses_create_params` and "
        "`.max_rollout_chars`.",
    )
    review_name: Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")] | None = Field(
        default=None,
        description="Names a review's folder under a training run's `reviews/`, or ends its file's name. Unset, it is "
        "made from the question, or is `reverified` for `ng_reverify`.",
    )


class TrainSettings(Section):
    """Each of these sets the trainer's field of the same name. Where both are given, the stronger layer wins."""

    max_steps: Count | None = Field(
        default=None, description="Steps to train; raising it extends a run. Unset, the trainer's field holds."
    )
    train_fpath: str | None = Field(
        default=None,
        description="The dataset to train on. Unset, it is the trainer's, else the agent's `train` datasets.",
    )
    validation_fpath: str | None = Field(
        default=None,
        description="The dataset to validate on. Unset, it is the trainer's, else the agent's `validation` datasets.",
    )
    experiment_name: str | None = Field(
        default=None,
        description="Without `output_dir`, a run goes to `results/<experiment_name>/<trial_name>`. Unset, the "
        "trainer's field holds.",
    )
    trial_name: str | None = Field(
        default=None, description="The last folder of that path. Unset, the trainer's field holds."
    )
    from_checkpoint: str | None = Field(
        default=None,
        description="Another run's checkpoint, at which this one starts as a branch. Unset, the trainer's field holds.",
    )
    check: bool = Field(
        default=False,
        description="Only tries one rollout for each source, one update and one weight sync, in the run's `check/` "
        "folder.",
    )


class Settings(
    LoadSettings,
    LaunchSettings,
    ReloadSettings,
    ServeSettings,
    SweepSettings,
    DumpSettings,
    ComposeSettings,
    ViewSettings,
    CollectSettings,
    CompareSettings,
    ExportSettings,
    AuditSettings,
    TrainSettings,
    DatasetOptions,
):
    """All of them together."""


# Short model blocks read these without interpolating them.
POLICY_VARIABLES = ("policy_base_url", "policy_api_key", "policy_model_name")

# Words in other systems' configs that ask for a trainer's back end.
BACKENDS = ("megatron", "tinker")
# And those that ask for a vision-language-action model.
VLA_MODELS = ("openvla", "openvla_oft", "openpi")
