"""Code that runs in NeMo Gym's interpreter, which can import nothing of Rollmesh."""
