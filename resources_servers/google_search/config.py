"""The fields of `google_search`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, IPvAnyNetwork, SecretStr, field_validator

from ng_core import EnvironmentConfig
from ng_core.config.schema import Count, Operational, Positive, ServerConfig, Url
from ng_core.config.tree import KeyPath
from ng_core.jsontext import Json

_GOOGLE_KEYS = ("google_api_key", "google_cx")


class SearchConfig(EnvironmentConfig):
    provider: Literal["local", "searxng", "tavily"] = "local"
    documents: Path = Path(__file__).parent / "data" / "corpus"
    searxng_url: Url | None = None
    tavily_base_url: Url = "https://api.tavily.com"
    tavily_api_key: SecretStr | None = None
    max_results: Annotated[Count, Field(le=20)] = 5
    search_timeout: Annotated[Positive, Operational] = 30
    browse_web: bool | None = Field(default=None, description="Unset, it is on for every provider but `local`.")
    allowed_networks: list[IPvAnyNetwork] = Field(default_factory=list)
    # Not operational: the model is told when a page runs past it.
    browse_timeout: Positive = 20
    max_page_bytes: Count = 5 * 1024 * 1024
    max_page_chars: Count = 10_000
    google_api_key: SecretStr | None = None
    google_cx: SecretStr | None = None

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        if "provider" not in fields:  # With one chosen, a top-level google_api_key may well be Gemini's.
            return {name: variables[name] for name in _GOOGLE_KEYS if variables.get(name) and name not in fields}
        if fields["provider"] == "tavily" and not fields.get("tavily_api_key"):
            return {"tavily_api_key": variables.get("tavily_api_key") or os.environ.get("TAVILY_API_KEY")}
        return {}

    @field_validator(*_GOOGLE_KEYS, mode="before")
    @classmethod
    def _refuse_google(cls, key: Any) -> None:
        if key:
            raise ValueError(
                "Google's Custom Search JSON API closes on 2027-01-01, so Rollmesh does not use it. Remove this "
                "key, and set provider to local (with documents), searxng (with searxng_url) or tavily (with "
                "tavily_api_key)"
            )

    def conflicts(self, servers: Mapping[str, ServerConfig]) -> Iterator[tuple[KeyPath, str]]:
        for provider, field in (("searxng", "searxng_url"), ("tavily", "tavily_api_key")):
            if self.provider == provider and not getattr(self, field):
                yield ("provider",), f"{provider} needs {field}"
            elif getattr(self, field) and "provider" not in self.model_fields_set:
                yield (field,), f"has no effect until provider is set to {provider}"

    def extras(self) -> dict[str, str]:
        return {"search": "trafilatura"}
