"""What lives in a worker process, and the formats that it shares with the notebook.

The notebook names the functions that it wants run by reference, so it imports `requests`, `tasks`,
`introspection`, `help` and `names` too. Those import torch and IPython only when functions run.
"""
