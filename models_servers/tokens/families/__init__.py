"""The chat formats of model families. A user's own family needs only the names here."""

from models_servers.tokens.families.family import Family, ParsedReply, ToolCall
from models_servers.tokens.families.reading import Cursor
from models_servers.tokens.families.schema_types import typed_argument
from models_servers.tokens.grammars.calls import CallSyntax

__all__ = ["CallSyntax", "Cursor", "Family", "ParsedReply", "ToolCall", "typed_argument"]
