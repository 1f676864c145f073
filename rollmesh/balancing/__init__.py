"""`component_placement: auto` during a training run: when GPUs should move, and moving them."""
