"""How processes exchange messages: one frame format, one handshake and one serializer.

Workers reach each other through `connection`. The notebook reaches them through ZeroMQ, which
frames and encrypts by itself (`zmq_link`). Importing these modules does not import torch.
"""
