"""Plans for `twins.Net`."""

from nbdist import Plan

ZERO = {"*": ("dp",), "*weight": ("dp", None)}
PLANS = {
    "replicated": None,
    "sharded": Plan(place=ZERO),
    "served": Plan(place={"*": "ps0/cpu"}),
    "mixed": Plan(
        place={
            "head.weight": (None, "dp"),
            "attention.out_proj.*": "ps0",
            "attention.in_proj_weight": ("dp", None),
            "rare.weight": ("dp", None),
            "rare.bias": "ps0",
            "frozen.weight": "ps0",
            "unused.bias": ("dp",),
        }
    ),
}
