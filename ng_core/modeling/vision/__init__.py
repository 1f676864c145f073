"""Models that see: how a picture becomes tokens, and how those enter the language model."""
