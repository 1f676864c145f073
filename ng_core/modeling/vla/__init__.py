"""Vision-language-action models, as the sampler and the trainer both compute with them."""
