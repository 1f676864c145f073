"""Resources servers: the code that hosts an `Environment`, then one folder per environment."""
