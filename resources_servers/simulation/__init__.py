"""What the simulators' servers share: the routes, and the processes in which environments step."""
