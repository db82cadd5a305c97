"""The user's side of tests/fixtures/release4: the code that made those files. Never change it.

The release at commit 81cfba6 ran `make`. Its models hold a hash and the label of each row.
"""

import json
import pickle

import torch
from release2_programs import orders
from release3_programs import interrupted, untrained
from released_programs import FIXTURES, sample
from torch import nn

import widegauss as wg
from widegauss.sklearn import CertifiedClassifier

RELEASE = FIXTURES / "release4"


def new_rows():
    x, y = sample()
    return x + torch.arange(x.numel()).reshape(x.shape).sin(), y


def make():
    RELEASE.mkdir()
    (x, y), net, expected = sample(), untrained(), {}
    try:
        interrupted(wg.learn_prior, untrained(), RELEASE / "prior.checkpoint", stop=4)
    except KeyboardInterrupt:
        interrupted(wg.learn_prior, net, None)
    wg.save(net, RELEASE / "prior.safetensors")
    try:
        interrupted(wg.fit, pickle.loads(pickle.dumps(net)), RELEASE / "fit.checkpoint", stop=4)
    except KeyboardInterrupt:
        expected["history"] = interrupted(wg.fit, net, None)
    wg.save(net, RELEASE / "model.safetensors")
    torch.save(net.state_dict(), RELEASE / "model.state")
    torch.save(net, RELEASE / "model.pickle")
    wg.certify(net, x, y, passes=8).save(RELEASE / "model.json")
    for method in ("draw", "held_out"):
        single = wg.certify_single(net, x, y, method=method, candidates=2).net
        wg.save(single, RELEASE / f"{method}.safetensors")
    torch.save(single, RELEASE / "held_out.pickle")
    wg.certify_held_out(single, *new_rows(), fresh=True).save(RELEASE / "fresh.json")

    # The prior's rows are named, and the rest of their sample is not.
    torch.manual_seed(0)
    named = wg.stochastic(nn.Linear(6, 3), seen=(x[::2], y[::2]))
    wg.save(named, RELEASE / "named.safetensors")
    wg.certify(named, x, y, passes=8).save(RELEASE / "named.json")
    wg.save(wg.load(FIXTURES / "release3" / "model.safetensors"), RELEASE / "resaved.safetensors")

    X, labels = orders()
    for rule in ("single", "vote"):
        model = CertifiedClassifier(width=8, epochs=1, votes=15, mc_error=0.05, rule=rule)
        (RELEASE / f"estimator-{rule}.pickle").write_bytes(pickle.dumps(model.fit(X, labels)))
        expected[rule] = model.predict_proba(orders(10, seed=1)[0]).tolist()
    (RELEASE / "expected.json").write_text(json.dumps(expected))
