"""The back end that trains a Hugging Face language model in this process."""
