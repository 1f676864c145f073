"""What servers say to each other: wire types, episodes, errors, and translation between APIs."""
