"""What the shipped graders share: finding an answer, reading a choice and asking a judge."""
