"""Modules that need only Python. A launched engine has this folder on its path, and may have no Rollmesh."""
