"""The layer above the engines: everything between OpenAI's APIs and token ids. `model.py` is the way in."""
