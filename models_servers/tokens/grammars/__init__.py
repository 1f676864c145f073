"""Grammars that hold a reply to a JSON schema, or to a tool call."""
