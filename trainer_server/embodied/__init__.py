"""Training a policy that acts in a simulator: its batcher and its back end."""
