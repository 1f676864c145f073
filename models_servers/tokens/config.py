"""The settings of every model server that deals in tokens."""

import os
from pathlib import Path
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from models_servers.server import ModelConfig
from models_servers.tokens.families.known import FamilyName
from models_servers.tokens.infill import InfillTemplate
from models_servers.usage import Prices
from ng_core.config.schema import Count, File, Operational, Positive, Whole
from ng_core.jsontext import Json
from ng_core.modeling.identity import folder_digest, hub_commit
from ng_core.modeling.source import ModelSource


def _text_or_file(template: str) -> str:
    return template if "{{" in template or "{%" in template else File(template)


class TokenConfig(ModelConfig):
    takes_broadcasts: ClassVar[bool] = False

    revision: str | None = None
    trust_remote_code: bool = False
    max_new_tokens: Count | None = None
    max_model_len: Count | None = None
    chat_template: Annotated[str, Field(min_length=1), AfterValidator(_text_or_file)] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    tool_format: FamilyName | None = None
    fim_template: InfillTemplate | None = None
    return_token_id_information: bool = False
    keep_completions: Annotated[Whole, Operational] = 0
    completion_lease: Annotated[Positive, Operational] = 3600
    weights_dir: Annotated[Path | None, Operational] = None
    prices: Annotated[Prices | None, Operational] = Prices(input=0, output=0)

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
        return ModelSource(self.model_files, self.revision, self.trust_remote_code, template)

    def gives_token_ids(self) -> bool:
        return True

    def serves_editors(self) -> bool:
        return self.keep_completions > 0

    def digests_of_fields(self) -> dict[str, str | None]:
        if not self.gives_token_ids():
            return {}
        names = {"tokenizer's folder": self.model_files, "model's folder": self.weights_name}
        local = {what: name for what, name in names.items() if os.path.isdir(name)}
        if self.model_files == self.weights_name:
            local.pop("tokenizer's folder", None)
        commit = None if "model's folder" in local else hub_commit(self.weights_name, self.revision)
        return {what: folder_digest(Path(name)) for what, name in local.items()} | {"revision": commit}
