"""What is optimised: advantages, and the losses that turn log-probs into a number."""
