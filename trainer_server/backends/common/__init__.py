"""What the torch and the Megatron back end share: packs of sequences, the passes over them, and checkpoints."""
