"""The config of a model server whose engine is an HTTP server of its own."""

import os
import re
from typing import Annotated, ClassVar
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, model_validator

from models_servers.hosted.endpoint import EndpointConfig
from models_servers.hosted.model import short_block_fallbacks
from models_servers.tokens.config import TokenConfig
from models_servers.tokens.served_lora import Lora
from ng_core.client.addresses import is_loopback
from ng_core.config.capabilities import EngineSetup
from ng_core.config.schema import Count, Operational, Section, Urls
from ng_core.config.settings import LOOPBACK
from ng_core.jsontext import Json

_TP_FLAG = re.compile(r"(--tp|--tp-size|-tp|--tensor-parallel-size)(=|$)")
Word = Annotated[str, BeforeValidator(lambda word: str(word) if type(word) in (int, float) else word)]


class Training(Section):
    """What a trainer will ask of the engines. It is filled in where the config has that trainer."""

    takes_turns: bool = Field(
        default=True,
        description="Whether the trainer may share the engines' GPUs, so that a launched engine must be able to sleep.",
    )
    lora: Lora | None = Field(
        default=None,
        description="The trainer's LoRA adapter, so that a launched engine can serve it. Unset, whole weights are "
        "trained.",
    )


class ServedConfig(TokenConfig, EndpointConfig):
    """Set either `base_url` to use running engines, or `launch` to have them started. Leave `replicas` unset."""

    aliases: ClassVar[dict[str, str]] = {"model": "model_name"}

    base_url: Annotated[Urls, Operational] = Field(
        default_factory=list,
        description="One running engine or a list; a rollout keeps to one, and moves on if that one fails. Left out "
        "without `launch`, it is the variable `policy_base_url`, else `OPENAI_BASE_URL`.",
    )
    api_key: SecretStr | None = Field(
        default=None,
        description="The engines' key. Unset, a launched engine gets a new one, and a running one gets "
        "`policy_api_key` or `OPENAI_API_KEY` if that was set with its URL.",
    )
    tokenizer: str | None = Field(
        default=None,
        description="The model's Hub name or folder, where the engine serves it under another name; unset, "
        "`model_name`. It needs no weights, but `config.json` must lie beside the tokenizer's files, for the "
        "vocabulary's size and the context length.",
    )
    launch: Annotated[bool, Operational] = Field(
        default=False, description="Starts the engines on free loopback ports, and restarts them when they die."
    )
    engines: Annotated[Count, Operational] = Field(
        default=1,
        description="How many engines are launched, on each node where a placement names several. More than one needs "
        "`launch`.",
    )
    tp_size: Annotated[Count, Operational] = Field(
        default=1, description="The GPUs of each launched engine, which are taken in order from `CUDA_VISIBLE_DEVICES`."
    )
    engine_args: list[Word] = Field(
        default_factory=list, description="A launched engine's own flags. They win over Rollmesh's."
    )
    engine_env: Annotated[dict[str, Word], Operational] = Field(
        default_factory=dict, description="A launched engine's environment variables. They win over Rollmesh's."
    )
    engine_python: Annotated[str | None, Operational] = Field(
        default=None,
        description="An interpreter that has the engine; it does not need Rollmesh, and its folder goes first on the "
        "engine's `PATH`. Unset, it is the server's own.",
    )
    merge_adapters: Annotated[bool, Operational] = Field(
        default=False, description="Takes a LoRA trainer's weights merged, although the engine could serve the adapter."
    )
    training: Annotated[Training | None, Operational] = Field(
        default=None,
        description="What a trainer will ask of the engines. It is filled in from the config's trainer, so write it "
        "only if the trainer is in another config.",
    )

    @property
    def model_files(self) -> str:
        return self.tokenizer or self.model_name

    @property
    def weights_name(self) -> str:
        return self.model_name if self.launch or os.path.isdir(self.model_name) else self.model_files

    @property
    def lora(self) -> Lora | None:
        """The adapter that it should serve, if the engine can."""
        return self.training.lora if self.training and not self.merge_adapters else None

    @property
    def takes_turns(self) -> bool:
        return bool(self.training and self.training.takes_turns)

    @property
    def is_kept_off_gpus(self) -> bool:
        return self.engine_env.get("CUDA_VISIBLE_DEVICES") == "" or flag_values(self.engine_args, "--device") == ["cpu"]

    def engine_flags(self, port: int, tp_flag: str) -> list[str]:
        """For an engine that we launch. The user's come last, so that they win."""
        revision = ["--revision", self.revision] if self.revision else []
        own_code = ["--trust-remote-code"] if self.trust_remote_code else []
        parallel = [tp_flag, str(self.tp_size)] if self.tp_size > 1 else []
        return ["--host", LOOPBACK, "--port", str(port), *revision, *own_code, *parallel, *self.engine_args]

    @classmethod
    def fallbacks(cls, fields: Json, variables: Json) -> Json:
        found = short_block_fallbacks(fields, variables, "base_url", "api_key")
        return {name: value for name, value in found.items() if name == "model_name" or not fields.get("launch")}

    def engine_setup(self) -> EngineSetup:
        names_gpus = bool(self.engine_env.get("CUDA_VISIBLE_DEVICES"))
        return EngineSetup(self.engines if self.launch else 0, tuple(self.engine_args), names_gpus)

    def when_trained_by(self, trainer: Json) -> Json:
        lora = trainer.get("lora")
        # Who broadcasts to another machine shares no folder with it, and an engine reads an adapter from one.
        is_remote = not all(is_loopback(urlsplit(url).hostname or "") for url in self.base_url)
        if is_remote and trainer.get("weight_sync") == "broadcast":
            lora = None
        adapter = {name: lora[name] for name in Lora.model_fields} if lora else None
        return {"training": {"takes_turns": trainer.get("collocated") is not False, "lora": adapter}}

    @model_validator(mode="after")
    def _attach_or_launch(self) -> "ServedConfig":
        if self.launch == bool(self.base_url):
            raise ValueError("set either base_url, to use running engines, or `launch: true`, to start one")
        if not self.launch and (self.engine_args or self.engine_env or self.engine_python):
            raise ValueError("engine_args, engine_env and engine_python need `launch: true`")
        if not self.launch and self.engines * self.tp_size > 1:
            raise ValueError("engines and tp_size need `launch: true`; list running engines in base_url")
        if self.engines * self.tp_size > 1 and any(map(_TP_FLAG.match, self.engine_args)):
            raise ValueError("set the tensor-parallel size with tp_size, not in engine_args")
        if self.replicas > 1 and not self.launch:
            raise ValueError("one process must order the weight updates; list several engines in base_url instead")
        return self


def flag_values(arguments: list[str], *names: str) -> list[str] | None:
    """What follows the last of these flags on a command line. None if there is none."""
    values: list[str] | None = None
    current: list[str] = []
    for word in arguments:
        if not word.startswith("-"):
            current.append(word)
            continue
        name, has_value, value = word.partition("=")
        current = [value] if has_value else []
        if name.replace("_", "-") in names:
            values = current
    return values
