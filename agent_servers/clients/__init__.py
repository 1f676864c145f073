"""An agent's side of the model server and of its resources servers."""
