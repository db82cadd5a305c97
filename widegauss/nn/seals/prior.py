"""A network's prior, with the record of what it saw. Nothing else sets, moves or seals one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from widegauss._utils.hashing import seal
from widegauss.data.examples import Examples
from widegauss.data.row_record import RowRecord
from widegauss.data.row_sets import NO_KEYS
from widegauss.data.unseen import Counted, count_unseen, with_training
from widegauss.nn.base import BaseNetwork
from widegauss.nn.gaussian import Gaussian, gaussians
from widegauss.nn.scalers import Scaler
from widegauss.nn.seals.fixed import fixed_tensors, own_attributes, tensor_attributes

# A frozen layer keeps its rows' fingerprint in this attribute, even inside another network.
MARK = "_widegauss_stamp"
_PARTED = (
    "taken out of the network that records which rows it saw, so it may depend on the data: pass "
    "that whole network, and use learn_prior or stochastic(..., seen=...) to move a prior"
)


class Prior:
    """A view of `net`: its Gaussian tensors' priors, its fixed tensors, and its `provenance`.

    A seal is a hash of tensors and, if they learned from rows, of those rows' fingerprint. So a
    tensor that is changed, or copied to a network with another record, no longer matches its seal.
    """

    def __init__(self, net: BaseNetwork) -> None:
        self.net, self.record = net, net.provenance

    @property
    def choices(self) -> int:
        return self.record.prior_choices

    @property
    def saw_rows(self) -> bool:
        return len(self.record.rows.seen) > 0

    @property
    def is_a_classifier(self) -> bool:
        """Whether its means, the head's too, were learned from recorded rows."""
        return self.saw_rows and self.record.head_was_learned

    def fixed_tensors(self) -> dict[str, Tensor]:
        found = fixed_tensors(self.net)
        found.pop("fixed_seal", None)
        return found

    def _fixed_seal(self, fingerprint: Tensor | None) -> Tensor:
        tensors = self.fixed_tensors() | tensor_attributes(self.net)
        if tensors and fingerprint is not None:
            tensors["/seen"] = fingerprint
        return seal(tensors).to(self.net.device)

    def _fixed_are_sealed(self, fingerprint: Tensor | None) -> bool:
        return torch.equal(self.net.get_buffer("fixed_seal"), self._fixed_seal(fingerprint))

    def _frozen_layers(self) -> Iterator[nn.Module]:
        for layer in () if self.net.body is None else self.net.body.modules():
            held = [*layer.parameters(False), *layer.buffers(False), *own_attributes(layer)]
            if held and not isinstance(layer, Gaussian):
                yield layer

    def freeze(self) -> Tensor:
        """Freezes the fixed tensors of a new network, and returns their seal."""
        for tensor in self.fixed_tensors().values():
            tensor.requires_grad_(False)
        return self._fixed_seal(None)

    def check(self) -> None:
        """Raises if a prior or a fixed tensor has moved, or is parted from its record."""
        fingerprint = self.record.fingerprint()
        if not all(tensor.prior_is_intact(fingerprint) for tensor in gaussians(self.net)):
            raise ValueError(
                "the prior was changed after it was set (by hand, or by a cast to 16 bits), or "
                f"was {_PARTED}"
            )
        if not self._fixed_are_sealed(None) and not self._fixed_are_sealed(fingerprint):
            raise ValueError(
                "a deterministic parameter, buffer or tensor attribute (of a BatchNorm, a "
                "LayerNorm or a frozen layer) has moved since the prior was set, which makes the "
                f"KL infinite; or it was {_PARTED}"
            )
        own = None if fingerprint is None else fingerprint.tolist()
        if any(getattr(layer, MARK, own) != own for layer in self._frozen_layers()):
            raise ValueError(f"a frozen layer was {_PARTED}")

    def count(self, examples: Examples, *, fresh: bool = False) -> Counted:
        """The examples that a certificate may count, and why."""
        rows = self.record.rows
        counted = count_unseen(examples, rows, features=self.net.features, fresh=fresh)
        if counted.record is not None:  # so that this sample is still recognised after saving
            self.record.rows = replace(rows, splits=counted.record.splits)
        return counted

    def record_training(self, examples: Examples) -> None:
        self.record.rows = with_training(self.record.rows, examples.row_keys)

    def declare(self, seen: Examples, held_out: Examples | None, *, by_head: bool) -> None:
        """Records that the weights of a new network saw these rows."""
        rest = NO_KEYS if held_out is None else held_out.row_keys
        self.record.rows = RowRecord.of(seen.row_keys, rest)
        self.record.head_was_learned = by_head
        fingerprint = self.record.fingerprint()
        assert fingerprint is not None
        for tensor in gaussians(self.net):
            if tensor.prior_is_intact():  # one that saw other rows keeps its seal, and is refused
                tensor.prior_seal = tensor.seal_for(fingerprint)
        self.net.fixed_seal = self._fixed_seal(fingerprint)
        for layer in self._frozen_layers():
            vars(layer).setdefault(MARK, fingerprint.tolist())

    @contextmanager
    def learning(self, seen: Examples, held_out: Examples, scaler: Scaler | None) -> Iterator[None]:
        """The means that the block leaves become the prior. If it fails, nothing has changed."""
        earlier_seal, earlier_scaler = self.net.fixed_seal, self.net.scaler
        try:
            self.record.rows = rows = RowRecord.of(seen.row_keys, held_out.row_keys)
            if scaler is not None:
                self.net.scaler = scaler.to(self.net.device, self.net.dtype)
                self.net.fixed_seal = self._fixed_seal(self.record.fingerprint())
            yield
        except BaseException:
            self.record.forget_rows()
            self.net.fixed_seal, self.net.scaler = earlier_seal, earlier_scaler
            raise
        else:
            self.record.rows = rows  # no posterior has been trained yet
            for tensor in gaussians(self.net):
                tensor.prior_mean.copy_(tensor.mean.detach())
            self.seal_gaussians()
        finally:
            self._return_to_prior()

    @torch.no_grad()
    def _return_to_prior(self) -> None:
        for tensor in gaussians(self.net):
            tensor.mean.copy_(tensor.prior_mean)
            if tensor.log_std_ratio is not None:
                tensor.log_std_ratio.zero_()
        self.net.zero_grad()

    def seal_gaussians(self) -> None:
        """For priors that were just learned, or cut or joined from ones that passed `check`."""
        for tensor in gaussians(self.net):
            tensor.prior_seal = tensor.seal_for(self.record.fingerprint())

    def restore_marks(self) -> None:
        """Gives loaded tensors the count of priors, and frozen layers the rows' fingerprint."""
        self.record.prior_choices = self.choices
        fingerprint = self.record.fingerprint()
        if fingerprint is not None and self._fixed_are_sealed(fingerprint):
            for layer in self._frozen_layers():
                vars(layer)[MARK] = fingerprint.tolist()
