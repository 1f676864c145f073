"""The headers that our servers add to a call."""

ROLLOUT_ID = "x-rollout-id"
ROLLOUT_SEED = "x-rollout-seed"
# "new" on a rollout's first call to a resources server, "open" on later ones.
ROLLOUT_SESSION = "x-rollout-session"
# On a call to a resources server: how many replies the model has given.
ROLLOUT_TURN = "x-rollout-turn"
# On a tool's reply: the environment has ended the episode.
EPISODE_ENDED = "x-episode-ended"
# On a tool's reply: it is a list of parts, with pictures. The body alone can't say so, as it may echo the model.
TOOL_PARTS = "x-tool-parts"
# With this header, a model server refuses a reply that its endpoint has had another model write.
NAMED_MODEL_ONLY = "x-named-model-only"
# With this, /run and /v1/responses may leave out what they would repeat of the request, which the caller has.
NO_ECHO = {"prefer": "return=minimal"}
