"""Run under torchrun: does each job on all the processes, and saves what the first one found."""

import copy
import gc
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from tasks import blobs, small_cnn
from torch.nn.parallel import DistributedDataParallel

import widegauss as wg
from widegauss.distributed import ShardedWideNet

X, Y = blobs(101)  # neither this nor the width divides evenly
SHAPE, OPTIONS = (6, 37, 3), {"bias": True, "learn_std": True, "activation": "gelu", "seed": 3}


def train_and_certify(net, path, risk="gaussian", methods=("monte_carlo", "berry_esseen")):
    history = wg.fit(net, X, Y, epochs=3, lr=0.05, batch_size=25, risk=risk, progress=False)
    certs = [asdict(wg.certify(net, X, Y, method=method, passes=50, seed=1)) for method in methods]
    if not isinstance(net, DistributedDataParallel) or dist.get_rank() == 0:
        wg.save(net, path)
    return {"history": history, "certs": certs}


def regression(net):
    targets, loss = X[:, 0].double(), wg.losses.Outside(1.0)
    history = wg.fit(net, X, targets, loss=loss, epochs=3, batch_size=25, progress=False)
    cert = wg.certify(net, X, targets, loss=loss, passes=50, seed=1)
    return [history[-1], {name: getattr(cert, name) for name in ("kl", "empirical_risk", "bound")}]


def refusal(kind, call):
    try:
        call()
    except kind as error:
        return str(error)
    return "not refused"


def own_loop(net):
    """One step of a user's loop, in which each process takes its rows. Returns a gradient."""
    rows = slice(dist.get_rank(), 96, dist.get_world_size()) if dist.is_initialized() else slice(96)
    risk = wg.error_probability(*net(X[rows].double()), Y[rows] % 2).mean()
    hidden = next(net.parameters())
    hidden.data += 0.1
    wg.Objective("mcallester", examples=96)(risk, wg.kl(net)).backward()
    return hidden.grad


def jobs(folder, wide, replicate):
    sharded = wide(*SHAPE, **OPTIONS).double()
    deep = replicate(wg.stochastic(small_cnn(), seen=None, prior_std=0.3).double())
    return {
        "sharded": train_and_certify(sharded, folder / "sharded"),
        "surrogate": train_and_certify(
            wide(*SHAPE, **OPTIONS).double(), folder / "surrogate", "surrogate"
        ),
        "replicated": train_and_certify(
            replicate(wg.WideNet(*SHAPE, **OPTIONS).double()), folder / "replicated"
        ),
        "deep": train_and_certify(deep, folder / "deep", methods=("monte_carlo",)),
        "sharded regression": regression(wide(6, 37, 1, **OPTIONS).double()),
        "replicated regression": regression(replicate(wg.WideNet(6, 37, 1, **OPTIONS).double())),
        "gradient": own_loop(replicate(wg.WideNet(6, 9, 2).double())),
        "samples": copy.deepcopy(sharded).sample(X, seed=2),
    }


def times_the_prior_is_sent(train):
    net = DistributedDataParallel(wg.WideNet(*SHAPE))
    with mock.patch.object(net, "_sync_module_buffers") as send:
        train(net)
    return send.call_count


def main(folder, earlier):
    dist.init_process_group("gloo")
    found = jobs(folder, ShardedWideNet, DistributedDataParallel)
    loaded = ShardedWideNet.load(earlier)
    found["units"] = loaded.shards.gather(len(loaded.head.hidden.weight.mean))
    found["loaded"] = [t.detach() for t in (*loaded(X.double()), loaded.kl())]
    found["fresh"] = loaded.shards.gather(asdict(wg.certify(loaded, X, Y, mc_error=0.02)))
    found["sent"] = [
        times_the_prior_is_sent(lambda net: wg.fit(net, X, Y, epochs=1, progress=False)),
        times_the_prior_is_sent(lambda net: net(X)),
    ]
    rank = dist.get_rank()
    found["different data"] = refusal(
        ValueError, lambda: wg.certify(wg.WideNet(*SHAPE), X + rank, Y, group=dist.group.WORLD)
    )
    found["outside"] = refusal(
        ValueError, lambda: ShardedWideNet(*SHAPE, group=dist.new_group([1]))
    )
    gc.collect()  # the mocks form cycles with their wrappers, which hold the group
    dist.barrier()
    dist.destroy_process_group()
    found["destroyed"] = refusal(RuntimeError, lambda: loaded(X.double()))
    if rank == 0:
        torch.save(found, folder / "found")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
