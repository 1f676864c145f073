"""Reviews of saved rollouts, step by step: a changed verifier's rewards, or a judge's answers to a question."""
