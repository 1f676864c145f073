"""The back end that trains a policy for a simulator."""
