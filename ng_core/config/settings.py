"""Top-level keys that are not servers. A file may hold those of any command."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, SecretStr

from ng_core.config.schema import Count, Host, Port, Positive, Section, Url, Whole
from ng_core.datasets.options import DatasetOptions
from ng_core.jsontext import MAX_BODY_BYTES, MAX_NESTING
from ng_core.protocol.wire import ResponsesParams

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
    host: Host | None = Field(default=None, description="Address to bind. Default: default_host.")
    port: Port = Field(default=11000, description="0 takes a free one.")
    url: Url | None = Field(default=None, description="Where clients and other machines find it.")
    gateway: bool = Field(
        default=False,
        description="Servers' addresses hold only for callers that use `url`. Others go through the head and "
        "published ports.",
    )


def _placements(value: Any) -> Any:
    if value == "auto":
        return {"actor,rollout": "auto"}
    if not isinstance(value, dict):
        raise ValueError("must be `auto`, or map servers to ranks as in `trainer,policy_model: 0-3`")
    if any(isinstance(ranks, dict) for ranks in value.values()):
        raise ValueError("node groups are not supported; write the ranks alone, as in `trainer: 0-3`")
    listed = {name: ranks if isinstance(ranks, list) else [ranks] for name, ranks in value.items() if ranks is not None}
    return {name: ",".join(map(str, ranks)) for name, ranks in listed.items()}


class ClusterSettings(Section):
    n_nodes: Annotated[Count, Field(le=1024)] = 1
    n_gpus_per_node: Annotated[Whole, Field(le=64)] | None = None
    component_placement: Annotated[dict[str, str], BeforeValidator(_placements)] = Field(default_factory=dict)
    ray_address: Host | None = None


class LoadSettings(Section):
    config_paths: list[str] = Field(default_factory=list, description="YAML files to merge, weakest first.")
    max_config_bytes: Count = Field(default=4 * 1024 * 1024, description="Largest config file. Command line only.")
    max_nesting: Annotated[Count, Field(le=200)] = Field(
        default=MAX_NESTING, description="Deepest config, body or row."
    )


class HeadAccess(Section):
    head_server: HeadSettings = Field(
        default_factory=HeadSettings, description="Its .host, .port (11000; 0 takes a free one) and, for clients, .url."
    )
    mesh_token: SecretStr | None = Field(
        default=None, description="For other users and machines. Else NG_MESH_TOKEN, else generated."
    )


class LaunchSettings(HeadAccess):
    launcher: Literal["local", "ray"] = Field(default="local", description="local, or ray for a Ray cluster.")
    cluster: ClusterSettings = Field(
        default_factory=ClusterSettings,
        description="Its .component_placement, .n_nodes, .n_gpus_per_node, .ray_address.",
    )
    default_host: Host = Field(default=LOOPBACK, description="Address that servers bind unless they set `host`.")
    output_dir: OutputPath = Field(default=Path("results"), description="Folder for logs, rollouts or a training run.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda v: str(v).lower())] = (
        Field(default="info", description="debug, info, warning or error.")
    )
    max_body_bytes: Count = Field(default=MAX_BODY_BYTES, description="Largest request body or dataset row.")
    max_restarts: int = Field(
        default=5, ge=0, description="Restarts in quick succession before a server stops the mesh."
    )
    startup_timeout: Positive = Field(default=1800, description="Seconds that a server may take to become ready.")
    unresponsive_timeout: Positive = Field(
        default=60, description="Seconds before a frozen server is killed and restarted."
    )
    unreachable_timeout: Positive = Field(
        default=60, description="Seconds that a call waits for a server to come back."
    )


class ReloadSettings(Section):
    reload: bool = Field(default=False, description="Restart a server when its Python file is saved.")


class ServeSettings(Section):
    server: str | None = Field(default=None, description="Key of the server to start, or head_server.")


class DumpSettings(Section):
    explain: bool = Field(default=False, description="Show the file and line that set each value.")


class ComposeOptions(Section):
    file: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] = "compose.yaml"
    gpus: bool | None = None
    user: Annotated[str, Field(pattern=r"^\d{1,9}:\d{1,9}$")] | None = None
    workdir: Annotated[str, Field(pattern=r"^/.")] | None = None
    build_context: str | None = None
    engine_image: str | None = None


class ComposeSettings(Section):
    compose: ComposeOptions = Field(
        default_factory=ComposeOptions,
        description="Its .file (compose.yaml), .gpus, .user, .workdir, .build_context and .engine_image.",
    )


class ViewerOptions(Section):
    port: Port | None = None
    open: bool = True
    tokenizer: str | None = None


class ViewSettings(Section):
    viewer: ViewerOptions = Field(
        default_factory=ViewerOptions,
        description="Its .port (11100, else a free one), .open (a browser) and .tokenizer (a model's folder or name).",
    )


class RunSettings(Section):
    """Of a collection and of a training run alike."""

    agent_name: str | None = Field(default=None, description="The agent's key. Default: the only one, else each row's.")
    num_samples_in_parallel: Count = Field(default=256, description="Rollouts at once.")
    responses_create_params: ResponsesParams = Field(
        default_factory=ResponsesParams, description="Overrides each row's, as in .temperature=0.7."
    )
    seed: int | None = Field(default=None, description="Fixes the embedded model's samples and the order of training.")
    max_attempts: Count = Field(default=5, description="Tries at one rollout before it counts as failed.")
    overwrite: bool = Field(default=False, description="Discard the run that is at the output path and start again.")


class PassSettings(Section):
    pass_reward: FiniteFloat | None = Field(
        default=None, description="The least reward that passes, for pass@k and for export. Default: 1."
    )


class CollectSettings(RunSettings, PassSettings):
    input_jsonl_fpath: str | None = Field(
        default=None, description="JSONL, JSON, CSV, Parquet or a Hugging Face name. Default: the agent's `datasets`."
    )
    output_jsonl_fpath: OutputPath | None = Field(default=None, description="Default: rollouts.jsonl in output_dir.")
    limit: Count | None = Field(default=None, description="Use only this many rows, counted before repeats.")
    num_repeats: Count | None = Field(default=None, description="Rollouts for each row. Default: 1.")
    max_cost: Positive | None = Field(
        default=None, description="Stop once the run has cost this much. It can be resumed."
    )
    max_consecutive_failures: Count = Field(default=50, description="Start no more after an outage fails this many.")
    resume_from_cache: bool = Field(
        default=True, description="With false, an existing run is refused instead of resumed."
    )


Termination = Literal["completed", "max_steps", "max_output_tokens", "context_length", "content_filter", "unknown"]


class ExportOptions(Section):
    format: Literal["sft", "preference"] = "sft"
    min_reward: FiniteFloat | None = None
    terminations: list[Termination] | None = None


class ExportSettings(PassSettings):
    export: ExportOptions = Field(
        default_factory=ExportOptions,
        description="Its .format (sft, or preference), .min_reward (for sft, pass_reward), .terminations (the uncut).",
    )


class TrainSettings(Section):
    """Each also sets the trainer's field of the same name."""

    max_steps: Count | None = Field(default=None, description="Steps to train. Raising it extends a run.")
    train_fpath: str | None = Field(default=None, description="Any dataset. Default: the agent's train dataset.")
    validation_fpath: str | None = Field(default=None, description="Default: the agent's validation dataset.")
    experiment_name: str | None = Field(
        default=None, description="Without output_dir, a run goes to results/THIS/trial_name."
    )
    trial_name: str | None = Field(default=None, description="The last folder of that path.")
    check: bool = Field(default=False, description="Try one rollout for each source, one update and one weight sync.")


class Settings(
    LoadSettings,
    LaunchSettings,
    ReloadSettings,
    ServeSettings,
    DumpSettings,
    ComposeSettings,
    ViewSettings,
    CollectSettings,
    ExportSettings,
    TrainSettings,
    DatasetOptions,
):
    """All of them together."""


# Short model blocks read these without interpolating them.
POLICY_VARIABLES = ("policy_base_url", "policy_api_key", "policy_model_name")

# Words in other systems' configs that ask for something that Rollmesh does not have.
NOT_BUILT = {
    "megatron": "the Megatron back end",
    "tinker": "the Tinker back end",
    "openvla": "pretrained vision-language-action models",
    "openvla_oft": "pretrained vision-language-action models",
    "openpi": "pretrained vision-language-action models",
    "maniskill": "the ManiSkill simulator",
    "libero": "the LIBERO simulator",
}
