"""Modules that need only torch. A launched engine has this folder on its path, and may have no Rollmesh."""
