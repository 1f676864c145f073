"""The back end that trains a vision-language-action model."""
