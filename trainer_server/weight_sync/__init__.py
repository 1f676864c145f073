"""How the trainer's weights reach its sampler."""
