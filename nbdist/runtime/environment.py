"""The environment variables that choose a backend. No torch, so the notebook can check them."""

import os

# The value that turns each on, those that leave it off, and what it does.
_SWITCHES = {
    "NBDIST_BACKEND": ("gloo", ("", "channel"), "to send CPU tensors through gloo on one host too"),
    "NBDIST_SHARED_GPU_NCCL": ("1", ("", "0"), "to use NCCL among trainers that share a GPU"),
}


def chosen(variable: str) -> bool:
    on, off, effect = _SWITCHES[variable]
    value = os.environ.get(variable, "")
    if value != on and value not in off:
        raise ValueError(f"{variable} is {value!r}. Set it to {on!r} {effect}, or leave it unset.")
    return value == on


def check() -> None:
    for variable in _SWITCHES:
        chosen(variable)
