"""What the trainer learns from: tasks, rollouts and reports, and the mini-batches that are made of them."""
