"""Translation between the Responses API, Chat Completions and rLLM's model call. No I/O."""
