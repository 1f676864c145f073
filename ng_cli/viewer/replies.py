"""What the pages' scripts are told."""

from pydantic import BaseModel, ConfigDict

from ng_core.jsontext import Json


class Reply(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Parent(Reply):
    # Of the parent, if it is open too.
    key: str | None
    path: str
    step: float


class BestCheckpoint(Reply):
    step: float
    metric: str
    value: float | None


class RunState(Reply):
    key: str
    name: str
    path: str
    training: bool
    # It changes whenever anything that is shown does.
    version: int
    # The share of the files that has been read.
    read: float
    unfinished_line: bool
    problems: list[str]
    metrics: Json
    # What a sweep says of its run.
    status: str | None
    error: str | None
    reviews: int
    parent: Parent | None
    best: BestCheckpoint | None


class RolloutFacts(Reply):
    id: str
    group: str
    part: str
    task: int
    sample: int | None
    agent: str
    outcome: str
    reward: float | None
    termination: str
    failure: str
    tokens: float | None
    calls: int
    seconds: float | None
    numbers: dict[str, float]


class RolloutPreview(RolloutFacts):
    prompt: str
    reply: str


class WholeRollout(RolloutFacts):
    row: Json
    video_problem: str | None = None


class Bar(Reply):
    """`min` and `max` are the least and the greatest value in it."""

    x: float
    width: float
    min: float
    max: float
    count: int


class Page(Reply):
    total: int
    page: int
    pages: int
    start: int


class Mean(Reply):
    mean: float | None
    stderr: float | None


class RewardMean(Mean):
    split: str
    # What it could be with the failed rollouts.
    range: list[float] | None


class FieldMean(Mean):
    name: str
    count: int


class RolloutTable(Page):
    rows: list[RolloutPreview]
    scored: int
    failed: int
    rewards: list[RewardMean]
    fields: list[FieldMean]
    # It says so if a trainer has saved only some of the rollouts.
    note: str
    mean_tokens: float | None
    median_seconds: float | None
    histogram: list[Bar]
    # For each column that can filter: its values, with their counts.
    facets: dict[str, list[list[str | int]]]


class TaskSummary(Reply):
    group: str
    part: str
    task: int
    prompt: str
    samples: int
    mean: float | None
    rewards: list[float | None]


class TaskTable(Page):
    rows: list[TaskSummary]
    kinds: dict[str, int]
    note: str


class TaskSamples(Reply):
    total: int
    samples: list[WholeRollout]


class TaskPair(Reply):
    a: TaskSummary
    b: TaskSummary
    change: float


class Difference(Reply):
    """B less A, for all tasks or for the slice with this label."""

    label: str
    tasks: int
    mean_a: float
    mean_b: float
    difference: float
    stderr: float | None
    interval: list[float] | None


class ComparedSide(Reply):
    """A training run has the steps of its validations, the one that is compared, and that one's mean reward."""

    steps: list[int]
    step: int | None
    recorded: float | None


class ComparisonTable(Page):
    rows: list[TaskPair]
    keys: list[str]
    sides: list[ComparedSide]
    # What can be compared besides the reward, and what the tasks can be sliced by.
    metrics: list[str]
    columns: list[str]
    # Why there are no figures.
    refusal: str | None
    notes: list[str]
    overall: Difference | None
    slices: list[Difference]
    kinds: dict[str, int]
    histogram: list[Bar]


class LastMean(Mean):
    step: float | None


class ClosingFigures(Reply):
    steps: float | None
    reward: LastMean | None
    held_out: LastMean | None
    val_loss: LastMean | None = None


class Setting(Reply):
    name: str
    # One for each run.
    values: list[str | None]


class Overview(Reply):
    runs: list[ClosingFigures]
    differences: list[Setting]


class ReviewSummary(Reply):
    key: str
    name: str
    kind: str
    title: str
    # For each split and metric, a list of its steps and one of its values.
    curves: dict[str, dict[str, list[list[float]]]]
    # Of an audit whose rollouts have no steps.
    yes_share: float | None
    yes_share_stderr: float | None
    reviewed: float | None
    expected: float | None
    first_lower_step: float | None
    rise: dict[str, float | None] | None


class SavedRecord(Reply):
    yaml: str
    provenance: Json


class ReplicaLoad(Reply):
    name: str
    status: str
    restarts: int
    # In cores.
    cpu: float | None


class RouteLoad(Reply):
    route: str
    # Calls a second, and their mean duration.
    rate: float | None
    seconds: float
    calls: float
    errors: float


class ServerLoad(Reply):
    name: str
    kind: str
    implementation: str
    references: list[str]
    measured: bool
    replicas: list[ReplicaLoad]
    routes: list[RouteLoad]
    in_flight: float
    queued: float
    # The mean number of its calls, those of them that it has not passed on, and their share of the mesh's.
    load: float
    held: float
    share: float


class Bottleneck(Reply):
    name: str
    why: str
    # Of a server that is down.
    status: str | None = None
    # The servers that it calls and that give no counters.
    unseen: list[str] | None = None


class MeshState(Reply):
    servers: list[ServerLoad]
    bottleneck: Bottleneck | None
