"""What holds the model and computes its gradients. `base.py` is all that the loop knows of one."""
