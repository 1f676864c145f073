"""The settings of every model server that deals in tokens."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from models_servers.server import ModelConfig
from models_servers.tokens.families.known import FamilyName
from models_servers.tokens.infill import InfillTemplate
from models_servers.usage import Prices
from ng_core.config.capabilities import Capability
from ng_core.config.schema import Count, File, Operational, Positive, Whole
from ng_core.jsontext import Json
from ng_core.modeling.identity import folder_digest, hub_commit
from ng_core.modeling.source import ModelSource


def _text_or_file(template: str) -> str:
    return template if "{{" in template or "{%" in template else File(template)


class TokenConfig(ModelConfig):
    """These fields apply to the models that give exact token ids, and so can be trained."""

    revision: str | None = Field(
        default=None, description="The Hub commit or branch of `model_name`. Unset, it is the latest."
    )
    trust_remote_code: bool = Field(
        default=False,
        description="Lets a model that comes with Python code run it, in the server, a launched engine and the "
        "trainer.",
    )
    max_new_tokens: Count | None = Field(
        default=None,
        description="The most tokens in a reply to a request that sets no limit; unset, the rest of the context. Any "
        "limit is cut to what the context has left.",
    )
    max_model_len: Count | None = Field(
        default=None, description="A shorter context length, in tokens. Unset, it is the engine's."
    )
    chat_template: Annotated[str, Field(min_length=1), AfterValidator(_text_or_file)] | None = Field(
        default=None,
        description="A Jinja file or its text, as for a base model that has no template; a trainer saves it with the "
        "model. Unset, it is the tokenizer's.",
    )
    chat_template_kwargs: Json = Field(
        default_factory=dict, description="Variables for the chat template, as in `{enable_thinking: false}`."
    )
    image_processor_kwargs: Json = Field(
        default_factory=dict,
        description="Settings for a vision model's image processor, as in `{max_pixels: 200704}`. A trainer uses them "
        "too, and saves them with the model.",
    )
    tool_format: FamilyName | None = Field(
        default=None,
        description="How the model writes tool calls and reasoning: a family's name, or your own as `file.py:Class`. "
        "Unset, it is read from the chat template.",
    )
    fim_template: InfillTemplate | None = Field(
        default=None,
        description="The prompt for a completion with a `suffix`, as in `<PRE> {prefix} <SUF>{suffix} <MID>`. Unset, "
        "the tokens of Qwen, StarCoder and DeepSeek are recognised in the vocabulary.",
    )
    return_token_id_information: bool = Field(
        default=False,
        description="Adds NeMo Gym's `prompt_token_ids`, `generation_token_ids` and `generation_log_probs` to replies.",
    )
    keep_completions: Annotated[Whole, Operational] = Field(
        default=0,
        description="How many of the latest completions outside rollouts are kept in memory, so that users can send "
        "feedback on them.",
    )
    completion_lease: Annotated[Positive, Operational] = Field(
        default=3600, description="Seconds for which such a completion is kept."
    )
    weights_dir: Annotated[Path | None, Operational] = Field(
        default=None,
        description="The folder for uploaded weights, which a separate SGLang or vLLM must be able to read. Unset, "
        "they go in the log folder.",
    )
    prices: Annotated[Prices | None, Operational] = Field(
        default=Prices(input=0, output=0),
        description="Dollars for a million tokens, if you want to count a cost for your own hardware.",
    )

    @property
    def model_files(self) -> str:
        """The Hub name or folder that has the tokenizer."""
        return self.model_name

    @property
    def weights_name(self) -> str:
        """The Hub name or folder that has the weights, as far as we know."""
        return self.model_name

    def model_source(self) -> ModelSource:
        template = self.chat_template
        if isinstance(template, File):
            template = Path(template).read_text(encoding="utf-8-sig")
        settings = self.image_processor_kwargs or None
        return ModelSource(
            self.model_files, self.revision, self.trust_remote_code, template, image_processor_kwargs=settings
        )

    def gives_token_ids(self) -> bool:
        return True

    def declared_capabilities(self) -> set[Capability]:
        return {Capability.SERVES_EDITORS} if self.keep_completions else set()

    def context_limit(self) -> int | None:
        return self.max_model_len

    def digests_of_fields(self) -> dict[str, str | None]:
        if not self.gives_token_ids():
            return {}
        names = {"tokenizer's folder": self.model_files, "model's folder": self.weights_name}
        local = {what: name for what, name in names.items() if os.path.isdir(name)}
        if self.model_files == self.weights_name:
            local.pop("tokenizer's folder", None)
        commit = None if "model's folder" in local else hub_commit(self.weights_name, self.revision)
        return {what: folder_digest(Path(name)) for what, name in local.items()} | {"revision": commit}
