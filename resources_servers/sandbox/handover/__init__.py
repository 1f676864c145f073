"""Gives a fresh sandbox the files that an agent has left in another, less those that would steer a task's tests.

It runs as a program where both sandboxes can be reached, under the Python that is there, so it needs only the standard
library of Python 3.9.
"""
