"""Loading, attention and weights, shared by samplers and the trainer. Only they import these modules."""
