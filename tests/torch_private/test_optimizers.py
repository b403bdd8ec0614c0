import functools

import torch

from nbdist._torch.optimizers import StepInterposer, is_patched


def test_only_the_update_runs_inside_the_interposer():
    calls = []

    class Child(torch.optim.SGD):
        def step(self, closure=None):
            calls.append("update")
            return super().step(closure)

    def around(update, *args):
        calls.append("enter")
        result = update(*args)
        calls.append("leave")
        return result

    other, optimizer = (kind([torch.ones(1)]) for kind in (torch.optim.SGD, Child))
    captured = optimizer.step
    interposer = StepInterposer(optimizer, around, lambda: calls.append("after"))
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre") or other.step())
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    assert captured(lambda: 7) == 7
    assert calls == ["pre", "enter", "update", "leave", "post", "after"]
    calls.clear()
    Child([torch.ones(1)]).step()
    interposer.remove()
    optimizer.step()
    assert "enter" not in calls and "after" not in calls


def test_a_patch_counts_only_if_it_hides_the_update(monkeypatch):
    optimizer, original = torch.optim.SGD([torch.ones(1)]), torch.optim.SGD.step
    assert not is_patched(optimizer) and not is_patched(torch.optim.AdamW([torch.ones(1)]))
    monkeypatch.setattr(torch.optim.SGD, "step", functools.wraps(original)(lambda o: original(o)))
    assert not is_patched(optimizer)
    monkeypatch.setattr(torch.optim.SGD, "step", lambda o: original(o))
    assert is_patched(optimizer)
