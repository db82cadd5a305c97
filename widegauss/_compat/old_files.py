"""What differs in the models, certificates and checkpoints of earlier formats."""

from dataclasses import replace
from typing import Any

from widegauss._compat import format1
from widegauss._utils.hashing import hash_tensors
from widegauss.data.unseen import Evidence
from widegauss.nn import description
from widegauss.nn.description import Description
from widegauss.nn.gaussian import gaussians
from widegauss.nn.network import Network

_FIELDS_SINCE = {
    2: "evidence copied_rows class_counts class_errors class_bounds class_names details",
    3: "dependence notes_hash",
}
_FORMAT2_COLUMN = ("name", "categories", "constant")


def fields_added_after(version: int) -> list[str]:
    """Those that a certificate of this format lacks. Each has a default."""
    return [n for since, names in _FIELDS_SINCE.items() if since > version for n in names.split()]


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
    return weights_hash == description.weights_hash(net) or weights_hash == format1.weights_hash(
        net
    )


def went_through_float32_exp(cert: Any, net: Network) -> bool:
    """Format 1 took learned deviations so, and that exp's last bit differs between devices."""
    learned = any(tensor.log_std_ratio is not None for tensor in gaussians(net))
    return learned and cert.weights_hash == format1.weights_hash(net)


def prepare_to_load(net: Network, version: int) -> Description:
    """Fits a user's network to take a file's tensors, and describes it as that format does."""
    if version > 1:
        return description.describe(net)
    format1.untie(net)
    return format1.describe(net)


def fill(net: Network, tensors: Any, version: int, *, assign: bool) -> None:
    if version > 1:
        description.fill(net, tensors, assign=assign)
    else:  # it holds no tensors that are attributes
        net.load_state_dict(tensors, assign=assign)


def hashes_with_format2_schema(net: Network) -> list[str]:
    """What the hash of a table's network may have been, before its schema grew.

    Format 2 kept the decimal mark only if it was declared.
    """
    if net.scaler is None or net.scaler.kind != "table":
        return []
    schema, described, found = net.scaler.spec()["schema"], description.describe(net), []
    columns = [{key: each[key] for key in _FORMAT2_COLUMN} for each in schema["columns"]]
    for decimal in (None, schema["decimal"]):
        old = {"target": schema["target"], "classes": schema["classes"], "decimal": decimal}
        described["scaler"]["spec"]["schema"] = {**old, "columns": columns}
        found.append(hash_tensors(description.tensors(net), described))
    return found


def checkpoint_task(
    task: dict[str, Any], saved: dict[str, Any], version: int, net: Network, batches: Any
) -> dict[str, Any]:
    """`task` as the checkpoint that holds `saved` would have recorded it."""
    if version == 1:
        data = batches.examples.keys().sum().item() if batches.loader is None else None
        start = format1.weights_hash(net)
        return {"data": data, "starting weights": start, "settings": task["settings"]}
    if saved.get("starting weights") in hashes_with_format2_schema(net):
        return {**task, "starting weights": saved["starting weights"]}
    return task
