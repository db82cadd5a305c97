"""Looks for the hashes of rows in each form in which a network can be stored."""

import hashlib
import io
import pickle

import numpy as np
import torch

import widegauss as wg


def hashes_in(content, x):
    """How many of the rows a reader confirms by hashing them, in float32 or in float64."""
    rows = np.asarray(x).reshape(len(x), -1) + 0.0
    return sum(
        any(hashlib.sha256(row.astype(form)).digest()[:8] in content for form in ("f4", "f8"))
        for row in rows
    )


def stored_forms(net, folder, untrained):
    """The bytes of each way to store it, with the network that they give back."""
    wg.save(net, path := folder / "model")
    yield path.read_bytes(), wg.load(path)
    yield (content := pickle.dumps(net)), pickle.loads(content)
    if not isinstance(net, wg.nn.SingleNet):
        torch.save(net.state_dict(), file := io.BytesIO())
        (again := untrained()).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        yield file.getvalue(), again
