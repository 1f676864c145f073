"""The back end on megatron-core, with tensor, pipeline, expert and data parallelism."""
