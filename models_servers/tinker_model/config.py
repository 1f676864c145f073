"""The settings of a model that Tinker samples from."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, PlainValidator, SecretStr

from models_servers.tokens.config import TokenConfig
from models_servers.usage import Prices
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, Operational, Positive
from ng_core.interop.tinker.access import ServiceUrl, access_fallbacks
from ng_core.jsontext import Json
from ng_core.modeling.identity import folder_digest, hub_commit


def _path_or_folder(value: Any) -> Path | str:
    """As a Path, a folder is looked for beside the file that names it."""
    if not isinstance(value, str | Path) or not value:
        raise ValueError("must be a tinker:// path, or the folder of a checkpoint")
    return value if str(value).startswith("tinker://") else Path(value)


class TinkerConfig(TokenConfig):
    """Tinker has the weights and samples. Only the tokenizer and the chat template are loaded here."""

    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    model_name: str = Field(description="The base model, by the name that the service has for it.")
    base_url: Annotated[ServiceUrl, Operational] = Field(
        description="The service: `public` for Thinking Machines', or a URL. Left out, it is `TINKER_BASE_URL`. "
        "There is no default, so that nothing goes to the public service unasked."
    )
    api_key: SecretStr | None = Field(
        default=None,
        description="The service's key. Unset, it is `TINKER_API_KEY`, which goes only to `TINKER_BASE_URL`, or "
        "without that to the public service.",
    )
    weights: Annotated[Path | str, PlainValidator(_path_or_folder)] | None = Field(
        default=None,
        description="Trained weights to sample from: a `tinker://` path, or the `final/` or a checkpoint of a run on "
        "Tinker. Unset, it is the base model.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="The Hub name or folder that has the model's tokenizer and `config.json`. Unset, it is "
        "`model_name` up to any colon.",
    )
    max_new_tokens: Count | None = Field(
        default=4096,
        description="The most tokens in a reply whose request sets no limit; with `null`, the rest of the context. Any "
        "limit is cut to what the context has left.",
    )
    requests_per_minute: Annotated[Positive | None, Operational] = Field(
        default=None,
        description="The most samples that are begun in a minute. They are spaced evenly and shared among the "
        "replicas. Unset, only the service's own limits apply.",
    )
    timeout: Annotated[Positive, Operational] = Field(
        default=3600, description="Seconds for one sample, with its wait at the service and the SDK's retries."
    )
    prices: Annotated[Prices | None, Operational] = Field(
        default=None,
        description="Dollars for a million tokens of sampling. Unset, the cost shows as unknown and `max_cost` is "
        "refused.",
    )

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        return access_fallbacks(fields)

    @property
    def model_files(self) -> str:
        # Tinker names a longer context as in `Qwen/Qwen3-8B:peft:131072`.
        return self.tokenizer or self.model_name.partition(":")[0]

    def declared_capabilities(self) -> set[Capability]:
        return super().declared_capabilities() | {Capability.SAMPLES_ON_TINKER}

    def digests_of_fields(self) -> dict[str, str | None]:
        """Only its name says which weights the service has, so no digest may stand for that."""
        if os.path.isdir(self.model_files):
            return {"tokenizer's folder": folder_digest(Path(self.model_files))}
        return {"revision": hub_commit(self.model_files, self.revision)}

    def extras(self) -> dict[str, str]:
        return {"tinker": "tinker transformers llguidance"}
