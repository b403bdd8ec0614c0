"""Keeping a grid of cases quick."""

import pytest


def mostly_slow(cases, quick):
    """``cases`` for `parametrize`. Those that are not ``quick(case)`` run only with ``--slow``."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if quick(case) else pytest.mark.slow,
        )
        for case in cases
    ]
