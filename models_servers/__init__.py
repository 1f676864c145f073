"""Model servers: the code that they share, then one folder per implementation."""
