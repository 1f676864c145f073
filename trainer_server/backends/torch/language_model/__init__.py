"""The back end that trains a Hugging Face language model, in one process or as one of several ranks."""
