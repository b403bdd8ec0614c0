"""Tensors are taken out of objects and put back."""

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import torch

from nbdist.rpc import serializer


def test_split_takes_each_tensor_out_once_and_keeps_its_graph():
    x, hooks = torch.ones(2, requires_grad=True) * 2, OrderedDict(a=1)
    value = SimpleNamespace(pair=(x, x), hooks=hooks, array=np.arange(3))
    stream, tensors = serializer.split(value, emptied=[hooks])
    assert len(tensors) == 1 and tensors[0] is x
    back = serializer.join(stream, [y := torch.zeros(2)])
    assert back.pair[0] is back.pair[1] is y
    assert back.hooks == {} and back.array.tolist() == [0, 1, 2]


def test_a_message_gives_up_dense_detached_tensors_and_keeps_objects_whole():
    layer, sparse = torch.nn.Linear(2, 1), torch.eye(3).to_sparse()
    stream, tensors = serializer.split_message({"a": [layer.weight, sparse], "layer": layer})
    assert [(t.is_sparse, t.requires_grad) for t in tensors] == [(False, False)] * 3
    back = serializer.join(stream, [tensor.clone() for tensor in tensors])
    assert torch.equal(back["a"][0], layer.weight)
    assert back["a"][1].is_sparse and torch.equal(back["a"][1].to_dense(), torch.eye(3))
    assert isinstance(back["layer"].bias, torch.nn.Parameter) and back["layer"].bias.requires_grad
    assert torch.equal(back["layer"].bias, layer.bias)
