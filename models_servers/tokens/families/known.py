"""The families that come with Rollmesh, and the setting that names one."""

from typing import Annotated

from pydantic import AfterValidator

from models_servers.tokens.families.family import Family
from models_servers.tokens.families.gemma import Gemma4
from models_servers.tokens.families.harmony import Harmony
from models_servers.tokens.families.json_calls import Granite3, Hermes, Llama3, Nemotron, Phi4Mini
from models_servers.tokens.families.named_calls import DeepSeekV3, DeepSeekV31, KimiK2, Mistral
from models_servers.tokens.families.tagged_calls import DeepSeekDsml, Glm, QwenXml
from ng_core.config.implementations import load_function
from ng_core.config.schema import Code
from ng_core.protocol.errors import UsageError

FAMILIES: dict[str, Family] = {
    "hermes": Hermes(),
    "qwen_xml": QwenXml(),
    "llama3": Llama3(),
    "glm": Glm(),
    "harmony": Harmony(),
    "gemma4": Gemma4(),
    "mistral": Mistral(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "deepseek_dsml": DeepSeekDsml(),
    "kimi_k2": KimiK2(),
    "granite3": Granite3(),
    "nemotron": Nemotron(),
    "phi4_mini": Phi4Mini(),
}


def _known_or_code(name: str) -> str:
    if ".py:" in name:
        return Code(name)
    if name not in FAMILIES:
        raise ValueError(f"must be one of {', '.join(FAMILIES)}, or a family of your own as file.py:name")
    return name


FamilyName = Annotated[str, AfterValidator(_known_or_code)]


def family_named(name: str) -> Family:
    if name in FAMILIES:
        return FAMILIES[name]
    found = load_function(name, "class")
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise UsageError(f"tool_format: {name} must be a subclass of models_servers.tokens.families.Family")
    return found()
