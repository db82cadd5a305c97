"""The user's side of tests/fixtures/release3: the code that made those files. Never change it.

The release at commit a2c34bf ran `make`. Its models hold sketches of the rows that they saw.
"""

import json
import math
import pickle

import numpy as np
import pandas as pd
import torch
from release2_programs import orders
from released_programs import FIXTURES, sample

import widegauss as wg
from widegauss.cli import recipes, runs
from widegauss.sklearn import CertifiedClassifier

RELEASE = FIXTURES / "release3"
RECIPE = """prior_bits = 0
data = { name = "table", target = "state" }
model = { width = 8, prior_std = 0.1 }
learned_prior = { epochs = 1 }
certify = { single = true }
"""


def untrained(seed=0):
    return wg.WideNet(6, 8, 3, prior_std=0.2, bias=True, seed=seed)


def interrupted(train, net, checkpoint, stop=math.inf):
    """`train` is `fit` or `learn_prior`: four epochs of two batches, stopped after `stop`."""
    calls = 0

    def count(batch):
        nonlocal calls
        if (calls := calls + 1) > stop:
            raise KeyboardInterrupt
        return batch

    x, y = sample()
    size = len(x) // (2 if train is wg.fit else 4)
    options = {"epochs": 4, "lr": 0.05, "batch_size": size, "progress": False}
    return train(net, x, y, **options, augment=count, checkpoint=checkpoint)


def copied_orders():
    X, y = orders(60)
    return pd.concat([X.assign(state=y, weight=np.sqrt(X["price"]).round(3))] * 3)


def make():
    RELEASE.mkdir()
    (x, y), net, expected = sample(), untrained(), {}
    try:
        interrupted(wg.learn_prior, untrained(), RELEASE / "prior.checkpoint", stop=4)
    except KeyboardInterrupt:
        interrupted(wg.learn_prior, net, None)
    try:
        interrupted(wg.fit, pickle.loads(pickle.dumps(net)), RELEASE / "fit.checkpoint", stop=4)
    except KeyboardInterrupt:
        expected["history"] = interrupted(wg.fit, net, None)
    wg.save(net, RELEASE / "model.safetensors")
    torch.save(net.state_dict(), RELEASE / "model.state")
    torch.save(net, RELEASE / "model.pickle")
    wg.certify(net, x, y, passes=8).save(RELEASE / "model.json")
    for method in ("draw", "held_out"):
        single = wg.certify_single(net, x, y, method=method, candidates=2)
        wg.save(single.net, RELEASE / f"{method}.safetensors")

    X, labels = orders()
    for rule in ("single", "vote"):
        model = CertifiedClassifier(width=8, epochs=1, votes=15, mc_error=0.05, rule=rule)
        (RELEASE / f"estimator-{rule}.pickle").write_bytes(pickle.dumps(model.fit(X, labels)))
        expected[rule] = model.predict_proba(orders(10, seed=1)[0]).tolist()
    (RELEASE / "table.toml").write_text(RECIPE)
    for name, table in {"orders": X.assign(state=labels), "copies": copied_orders()}.items():
        table.to_csv(data := RELEASE / f"{name}.csv", index=False)
        runs.train_run(recipes.read_recipe(RELEASE / "table.toml"), data=data, out=RELEASE / name)
        for unused in ("report.html", "history.png", "history.json"):
            (RELEASE / name / unused).unlink()
    (RELEASE / "table.toml").unlink()
    (RELEASE / "expected.json").write_text(json.dumps(expected))
