"""`ng_view`, and the head server's page on the live mesh."""
