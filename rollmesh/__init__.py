"""Running things: launchers and the head server, collections, and saved runs."""
