"""What differs in the models, certificates and checkpoints of earlier formats."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from widegauss._migrations import format1
from widegauss.data.unseen import Evidence
from widegauss.nn import description
from widegauss.nn.description import Description
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network

_FIELDS_SINCE = {
    1: "bound vote_bound confidence method empirical_risk empirical_upper kl examples excluded "
    "passes draws errors allowance delta delta_mc prior_choices attempts seed replayed data_hash "
    "weights_hash versions",
    2: "evidence copied_rows class_counts class_errors class_bounds class_names details",
    3: "dependence notes_hash",
    4: "assume_independent unpaid_models",
}


def fields_of_format(version: int) -> list[str]:
    """Those that every certificate of this format has. Any other has a default."""
    return [n for since, names in _FIELDS_SINCE.items() if since <= version for n in names.split()]


def with_evidence(cert: Any, evidence: Evidence, class_counts: tuple[int, ...]) -> Any:
    """`cert`, with what was found in place of what its format did not record."""
    if cert.evidence == "unrecorded" and not cert.class_counts:
        return replace(cert, evidence=evidence, class_counts=class_counts)
    # Format 2 took the user's word about a fixed module's rows as known.
    of_a_module = cert.method == "held_out" and cert.details.get("of") != "prior"
    if of_a_module and not cert.notes_hash and evidence == Evidence.DECLARED:
        return replace(cert, evidence=evidence)
    return cert


def has_hash(net: Network, weights_hash: str) -> bool:
    """Whether this is the hash of `net` in any format."""
    return weights_hash == net.weights_hash() or weights_hash == format1.weights_hash(net)


def went_through_float32_exp(cert: Any, net: Network) -> bool:
    """Format 1 took learned deviations so, and that exp's last bit differs between devices."""
    learned = any(tensor.log_std_ratio is not None for tensor in gaussians(net))
    return learned and cert.weights_hash == format1.weights_hash(net)


def prepare_to_load(net: Network, version: int) -> Description:
    """Fits a user's network to take a file's tensors, and describes it as that format does."""
    if version > 1:
        return net.describe()
    format1.untie(net)
    return format1.describe(net)


def fill(net: Network, tensors: Any, version: int, *, assign: bool) -> None:
    if version > 1:
        description.fill(net, tensors, assign=assign)
    else:  # it holds no tensors that are attributes
        net.load_state_dict(tensors, assign=assign)


def _has_recorded_kl(net: Network, tensors: dict[str, Tensor], history: list[Any]) -> bool:
    """Whether a checkpoint's weights are as far from the prior of `net` as from their own."""
    pairs = [
        (own, tensors.get(f"parameter/0.{name}"), own.data)
        for name, own in net.named_parameters()
        if own.requires_grad
    ]
    if any(saved is None or saved.shape != own.shape for own, saved, _ in pairs):
        return False
    try:
        for own, saved, _ in pairs:
            assert saved is not None
            own.data = saved.to(own)
        with torch.no_grad():
            return math.isclose(float(net.kl(torch.float64)), history[-1]["kl"], rel_tol=1e-6)
    finally:
        for own, _, before in pairs:
            own.data = before


def checkpoint_task(
    task: dict[str, Any],
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    version: int,
    net: Network,
    batches: Any,
) -> dict[str, Any]:
    """`task` as the checkpoint with this header and these tensors would have recorded it.

    Up to format 3, the hash of the starting weights covered a record of the rows that is no longer
    made. So a network that has met rows is recognised by the checkpoint's KL from its prior.
    """
    if version == 1:
        data = batches.examples.keys().sum().item() if batches.loader is None else None
        start = format1.weights_hash(net)
        task = {"data": data, "starting weights": start, "settings": task["settings"]}
    met_rows = any(net.provenance.rows.digests())
    if version <= 3 and met_rows and _has_recorded_kl(net, tensors, header["history"]):
        return {**task, "starting weights": header["task"].get("starting weights")}
    return task
