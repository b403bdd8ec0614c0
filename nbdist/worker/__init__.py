"""What lives in a worker process, and the formats that it shares with the notebook.

The notebook imports `messages` and `names` too, so those never import torch.
"""
