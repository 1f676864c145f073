"""What the sampler and the trainer both need of Tinker. Only `service.py` imports its SDK."""
