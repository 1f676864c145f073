"""Other people's clients, each used as its own manual shows. They run in the interpreter of `clients.txt`."""
