import torch
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from nbdist._torch.cluster import split_indices, undistributed_state


def test_placements_deal_out_indices():
    def dealt(placement, size):
        return [piece.tolist() for piece in split_indices(placement, torch.arange(size), 2)]

    assert dealt(Shard(1), 3) == [[0, 1], [2]]
    assert dealt(Shard(0), 1) == [[0], []]
    assert dealt(_StridedShard(0, split_factor=2), 8) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_only_the_hooks_of_torch_distributed_are_dropped():
    def theirs(*args):
        pass

    theirs.__module__ = "torch.distributed.fsdp"
    module = torch.nn.Linear(1, 1)
    module.register_forward_hook(print)
    assert undistributed_state(module) is None
    module.register_forward_pre_hook(theirs, with_kwargs=True)
    module.register_forward_hook(theirs, always_call=True)
    module.register_state_dict_pre_hook(theirs)
    module.register_load_state_dict_pre_hook(theirs)
    module.register_load_state_dict_post_hook(theirs)
    state = undistributed_state(module)
    tables = {
        name: list(table.values()) for name, table in state.items() if "hooks" in name and table
    }
    assert tables == {"_forward_hooks": [print]}
