"""Models that release 0.1 saved with `torch.save` keep opening. The file is never regenerated."""

import io
from pathlib import Path

import torch


def test_a_model_with_tables_and_remote_modules_opens_and_gives_its_old_output():
    saved = torch.load(Path(__file__).parent / "stored/model_0.1.pt", weights_only=False)
    model = torch.load(io.BytesIO(saved["during_job"].numpy().tobytes()), weights_only=False)
    ids = saved["ids"]
    hidden = model.remote(model.table(ids).sum(1) + model.bag(ids))
    assert (model.table.size(), model.table.max_rows) == (4, 50)
    for moved in model.moved, saved["moved_after_job"]:
        torch.testing.assert_close(
            model.served(moved.forward_async(hidden).wait()), saved["output"]
        )
