"""Multiple-choice questions that the model answers by searching and reading."""
