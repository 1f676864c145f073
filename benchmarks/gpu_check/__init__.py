"""`make gpu-check`: the GPU tests, and then the reference step beside TRL and the floor of this card."""
