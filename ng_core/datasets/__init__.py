"""The one streaming dataset reader."""
