"""The base class of stochastic and single networks, which places, checks and scales inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from widegauss.data.tensors import as_tensor, is_finite
from widegauss.nn.provenance import Provenance
from widegauss.nn.scalers import Scaler


class NotFiniteError(ValueError, FloatingPointError):
    """A network gave NaN or infinity, which has no largest class."""


def finite(outputs: Tensor) -> Tensor:
    if not is_finite(outputs):
        raise NotFiniteError("the network's outputs hold NaN or infinity")
    return outputs


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU need not wait for it; a copy to the host must."""
    return tensor.to(device, non_blocking=device.type == "cuda")


class Features(nn.Module):
    """A fixed map of each example that learns nothing from data, such as a `FeatureMap`."""

    def specs(self) -> list[dict[str, Any]]:
        """Plain data, which is saved with the model and covered by its certificate."""
        raise NotImplementedError


class BaseNetwork(nn.Module):
    """x -> features -> scaler -> body -> dense layers. All but the last may be absent."""

    features: Features | None
    scaler: Scaler | None
    body: nn.Module | None
    provenance: Provenance

    def _dense_weights(self) -> Tensor:
        """[outputs, inputs] of the first dense layer."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self._dense_weights().device

    @property
    def dtype(self) -> torch.dtype:
        return self._dense_weights().dtype

    def place(self, x: Any) -> Tensor:
        """`x` on this network's device, in its dtype. A body's token numbers stay integers."""
        if self.device.type == "mps":
            raise TypeError(
                "the network is on mps, which has no float64 to train and certify with: call "
                "net.cpu() first"
            )
        return self._cast(moved(as_tensor("x", x), self.device))

    def _cast(self, rows: Tensor) -> Tensor:
        if self.body is not None and rows.dtype in (torch.int32, torch.int64):
            return rows
        return rows.to(self.dtype)

    def checked_rows(self, x: Any) -> Tensor:
        """`place`, for a batch that is to be classified."""
        rows = self.place(x)
        if rows.dim() < 2:
            raise ValueError(
                f"x has shape {tuple(rows.shape)}, but must have shape (examples, ...)"
            )
        if not (self.scaler is not None and self.scaler.takes_empty) and not is_finite(rows):
            raise ValueError("x holds NaN or infinity")
        return rows

    def scaled(self, x: Tensor) -> Tensor:
        """What goes into the body, or into the dense layers if there is none."""
        if self.features is not None:
            x = self.features(x).to(self.dtype)
        if self.body is None and x.dim() > 2 and x.shape[-1] != self._dense_weights().shape[1]:
            x = x.flatten(1)
        return x if self.scaler is None else self.scaler(x)
