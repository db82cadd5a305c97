"""Up to format 3, a network's record held sketches, from which some of its rows can be read back.

They are dropped as soon as the network is loaded. Its certificates name a hash that covered them,
so that hash is worked out first, and kept in `Provenance.former_hashes`.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from widegauss._migrations import format1


def _take(provenance: Any) -> Tensor | None:
    sketches: Tensor | None = vars(provenance).pop("sketches", None)
    return sketches if sketches is not None and len(sketches) else None


def _record_with(provenance: Any, sketches: Tensor) -> Tensor:
    """As formats 2 and 3 saved and hashed it."""
    tables = [provenance.seen, provenance.held_out, provenance.trained, sketches]
    return torch.cat([provenance.as_tensor()[:2], provenance.packed(tables)])


def _keep_former_hash(net: Any, sketches: Tensor) -> None:
    record = net.provenance
    now = net.hash_with_record(record.as_tensor())
    record.former_hashes[now] = net.hash_with_record(_record_with(record, sketches))


def drop_from_network(net: Any) -> None:
    record = net.provenance
    if (sketches := _take(record)) is None:
        return
    with suppress(TypeError):  # a network with no description has no hash, and no certificate
        _keep_former_hash(net, sketches)
    if format1.can_hold(net):
        now = format1.hash_with_sketches(net, None)
        record.former_hashes[now] = format1.hash_with_sketches(net, sketches)


def drop_from_single(net: Any) -> None:
    if (sketches := _take(net.provenance)) is not None:
        _keep_former_hash(net, sketches)
