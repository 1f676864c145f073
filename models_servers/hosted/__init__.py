"""Models behind a provider's endpoint, and the calls that reach them."""
