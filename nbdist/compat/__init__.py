"""Users' own `torch.distributed` code: the interposer, their groups, and DDP and FSDP2 repair."""
