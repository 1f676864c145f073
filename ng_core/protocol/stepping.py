"""The routes of an episode in which the environment gets each of the model's replies whole, as NeMo Gym's games do."""

# Their bodies are those of a conversation's opening and turns, but a step's `response` is the latest reply alone.
RESET_PATH = "/session/reset"
STEP_PATH = "/session/step"
