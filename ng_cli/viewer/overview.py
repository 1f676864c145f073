"""Several runs side by side: their closing figures, and the settings in which they differ."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ng_cli.viewer.figures import reward_means
from ng_cli.viewer.open_runs import OpenRun
from ng_cli.viewer.records import Curves
from ng_cli.viewer.run import Run
from ng_core.config.dump import to_yaml
from ng_core.config.tree import Node, Origin, Unreadable, server_of
from ng_core.config.yaml_reader import read_yaml
from ng_core.jsontext import Json, dumps
from rollmesh.results.rows import at

_MAX_CONFIG_BYTES = 1 << 24
_MAX_CONFIG_NESTING = 100
_VALUE_CHARS = 500
# These only say where a run's results went.
_PLACES = ("output_dir", "output_jsonl_fpath", "trial_name")


def closing_figures(run: Run) -> Json:
    if not run.training:
        means = {mean["split"]: mean | {"step": None} for mean in reward_means(run.entries(), run.curves())}
        return {"steps": None, "reward": means.get("") or means.get("train"), "held_out": means.get("validation")}
    curves = run.curves()
    steps = max((max(values) for values in curves.values()), default=None)
    names = {"reward": "reward_mean", "held_out": "val_reward_mean", "val_loss": "val_loss"}
    return {"steps": steps} | {figure: _last_value(curves, metric) for figure, metric in names.items()}


def config_as_yaml(run: Run) -> str:
    """Where no config was saved, the fingerprint has most of it."""
    saved = run.record.get("config") or run.record.get("fingerprint")
    return run.written_config().decode(errors="replace") or (to_yaml(saved) if isinstance(saved, dict) else "")


def differences(runs: list[OpenRun]) -> list[Json]:
    """Return each setting that differs, with each run's value as text. A run that has not begun has only overrides."""
    saved = [_settings_of(opened.run) for opened in runs]
    swept = [opened.swept.overrides if opened.swept else {} for opened in runs]
    shown = [
        {name: _as_text(value) for name, value in (overrides | settings).items()}
        for overrides, settings in zip(swept, saved, strict=True)
    ]
    begun = [texts for texts, settings in zip(shown, saved, strict=True) if settings]
    names = dict.fromkeys(name for overrides in swept for name in overrides)
    for name in dict.fromkeys(name for texts in begun for name in texts):
        if name.rpartition(".")[2] not in _PLACES and len({texts.get(name) for texts in begun}) > 1:
            names[name] = None
    return [{"name": name, "values": [_shortened(texts.get(name)) for texts in shown]} for name in names]


def _last_value(curves: Curves, metric: str) -> Json | None:
    values = curves.get(metric)
    if not values:
        return None
    step = max(values)
    errors = curves.get(f"{metric.removesuffix('_mean')}_stderr", {})
    return {"mean": values[step], "stderr": errors.get(step), "step": step}


def _settings_of(run: Run) -> Json:
    """Two runs of one config still differ if their code or their data does, so digests and versions are included."""
    config = _parsed(run.written_config()) or run.record.get("config")
    settings: Json = {}
    for key, block in config.items() if isinstance(config, dict) else ():
        if server := server_of(Node.of(block, Origin())):
            _, implementation, fields = server
            settings[f"{key}.implementation"] = implementation
            settings.update(_flattened(key, fields.plain() or {}))
        else:
            settings.update(_flattened(key, block))
    fingerprint = at(run.record, "fingerprint", "experiment") or run.record.get("fingerprint")
    if isinstance(fingerprint, dict):
        settings |= {name: value for name, value in fingerprint.items() if name.endswith(("(SHA-256)", ".data"))}
    for name, value in run.provenance().items():
        if name in ("rollmesh_version", "git", "packages", "models"):
            settings.update(_flattened(f"provenance.{name}", value))
    return settings


@lru_cache(maxsize=1024)
def _parsed(config: bytes) -> Any:
    try:
        return read_yaml(config, Origin(), _MAX_CONFIG_BYTES, _MAX_CONFIG_NESTING).plain()
    except Unreadable:
        return None


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _flattened(f"{name}.{key}", member)
    else:
        yield name, value


def _as_text(value: Any) -> str:
    """A number reads the same whether it was written as 1 or as 1.0."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return value if isinstance(value, str) else dumps(value).decode(errors="replace")


def _shortened(text: str | None) -> str | None:
    return f"{text[:_VALUE_CHARS]}…" if text and len(text) > _VALUE_CHARS else text
