"""The back end that has Tinker hold the weights and compute the gradient."""
