"""Calling servers: their addresses, the HTTP client, retries, and the rollout runner."""
