"""The notebook sends requests while one of its other threads imports torch."""

import sys
import types

from nbdist.rpc.serializer import Packer


def test_a_request_is_packed_while_torch_is_half_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    function, args = Packer().pack((lambda x: x + 1, (2,))).load()
    assert function(*args) == 3
