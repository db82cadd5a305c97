"""Parts a network that was just loaded from the record of rows of an earlier format.

Its certificates name a hash that covered that record, so that hash is worked out first, and kept
in `Provenance.former_hashes`. Its seals held the sum of the rows' hashes. Two such sums give away
a row in which they differ, so intact seals are made anew.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from widegauss._migrations import format1
from widegauss._migrations.old_records import PENDING, OldRecord
from widegauss.data.unseen import with_training
from widegauss.nn.gaussian import gaussians
from widegauss.nn.seals.prior import MARK


def _renew_marks(net: Any, old: Tensor, new: Tensor) -> None:
    for layer in net.modules():
        if vars(layer).get(MARK) == old.tolist():
            vars(layer)[MARK] = new.tolist()


def _renew_seals(net: Any, old: Tensor, new: Tensor) -> None:
    for tensor in gaussians(net):
        if torch.equal(tensor.prior_seal, tensor.seal_for(old)):
            tensor.prior_seal = tensor.seal_for(new)
    if net.prior._fixed_are_sealed(old):
        net.fixed_seal = net.prior._fixed_seal(new)
    _renew_marks(net, old, new)


def _hash_with(net: Any, old: OldRecord) -> str:
    found = net.hash_with_record(old.as_format2())
    return old.former_hashes.get(found, found)


def upgrade_network(net: Any) -> None:
    record = net.provenance
    old = vars(record).pop(PENDING, None)
    if old is None or not any(record.rows.digests()):
        return
    former = first = None
    with suppress(TypeError):  # a network with no description has no hash, and no certificate
        former = _hash_with(net, old)
    if format1.can_hold(net):
        first = format1.hash_with(net, old)
        first = old.former_hashes.get(first, first)
    if (fingerprint := old.fingerprint()) is not None:
        _renew_seals(net, fingerprint, record.fingerprint())
    if former is not None:
        record.former_hashes[net.weights_hash()] = former
    if first is not None:
        record.former_hashes[format1.hash_with_digests(net)] = first


def upgrade_single(net: Any) -> None:
    """Its source has been upgraded already, and still has the keys of its rows."""
    if (old := vars(net.provenance).pop(PENDING, None)) is None:
        return
    net.provenance.former_hashes[net.weights_hash()] = _hash_with(net, old)
    source = net.source.provenance
    if (fingerprint := OldRecord(seen=source.rows.seen.keys).fingerprint()) is not None:
        _renew_marks(net, fingerprint, source.fingerprint())
    # Only the single network records the sample on which it was certified.
    certified = old.trained if len(old.trained) else old.seen
    source.rows = replace(source.rows, splits=with_training(source.rows, certified).splits)
