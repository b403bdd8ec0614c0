"""How an entry of the catalogue is written.

An entry is a class whose methods are named after moments of the loop, or one function under
``@at(moment)``. A method gets the `Run`. Unless noted, its result is compared with DDP's.

| Moment | When |
|---|---|
| ``build`` | The model exists, and nothing else does |
| ``optimize`` | Returns the optimizer |
| ``ready`` | Just before DDP or ``distribute`` |
| ``start`` | Just after that |
| ``before`` | Before each forward |
| ``forward`` | In the model's forward. It gets the model and an activation, and returns one |
| ``loss`` | After the forward. Returns a term for the loss, or None |
| ``backward`` | In place of ``loss.backward()``. It also gets the loss |
| ``grads`` | After backward |
| ``update`` | In place of ``optimizer.step()`` |
| ``stepped`` | After the step |
| ``clear`` | In place of ``optimizer.zero_grad()`` |
| ``end`` | After the last step |
"""

from dataclasses import dataclass

ELSEWHERE = frozenset(["sharded", "served", "mixed", "split", "remote", "staged"])
"""The plans under which some parameter is not replicated."""
MODEL_AXIS = frozenset(["split", "staged"])


@dataclass(frozen=True)
class Use:
    """Under ``plans``, it may raise an error that matches ``error``. It may never differ."""

    cls: type
    error: str | None
    plans: frozenset[str]


USES: dict[str, Use] = {}


def use(cls=None, *, raises=None, under=ELSEWHERE):
    def add(cls):
        assert cls.__name__ not in USES, cls.__name__
        USES[cls.__name__] = Use(cls, raises, frozenset(under if raises else ()))
        return cls

    return add if cls is None else add(cls)


def at(moment, **options):
    def add(function):
        use(type(function.__name__, (), {moment: staticmethod(function)}), **options)
        return function

    return add
