from dataclasses import replace

import numpy as np

from nbdist.traffic import Label, Mark, Prediction, Traffic
from nbdist.traffic.table import Table


def one_step(trainers, servers=1, served=True, name="fc1.weight"):
    """A 4,000-byte tensor is replicated, and a 1,000-byte one is on ps0 or replicated too."""
    names = [f"trainer{i}" for i in range(trainers)]
    prediction = Prediction(dict.fromkeys(names + [f"ps{i}" for i in range(servers)], "cpu"))
    tensors = ((name, 4000),) if served else ((name, 4000), ("embed.weight", 1000))
    prediction.collective("all_reduce", [names], Label("gradient", "backward", tensors))
    if served:
        common = {"tensor": "embed.weight", "bytes": 1000}
        prediction.record(
            kind="gradient", phase="backward", op="push", src=names, dst="ps0", **common
        )
        prediction.record(
            kind="parameter", phase="forward", op="pull", src="ps0", dst=names, **common
        )
    sizes = {"parameter": 4000, "gradient": 4000, "optimizer": 8000, "peak": 20_000}
    return prediction.build({f"{name}/cpu": sizes for name in names})


def run(trainers=2, steps=10, **options):
    """Half of the steps replicated, and then an edit."""
    tables, halves = [], [one_step(trainers, served=served, **options) for served in (False, True)]
    for step in range(steps):
        table = halves[step >= steps // 2].table
        rows = table.rows.copy()
        rows["step"] = rows["last_step"] = step
        rows["time"], rows["wait"] = 100 + step + np.arange(len(rows)) / 1000, 0.25
        tables.append(Table(table.words, rows))
    marks = (Mark(steps // 2, f"{options.get('name', 'embed.weight')} → ps0/cpu"),)
    measured: Traffic = replace(halves[1], table=Table.join(tables), marks=marks, predicted=False)
    return measured
