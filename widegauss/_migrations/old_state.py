"""Brings the pickles and state dictionaries of earlier releases up to date.

The classes call these from `__setstate__` and `_load_from_state_dict`. Each leaves a current state
as it is.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss._utils.hashing import seal

State = dict[str, Any]
_OLD_SEAL = "_has_format1_seal"
_HAS_FORMER_HASHES = -3  # the first number of such a record
_SKETCH_SIZE = 16


def _one_choice(like: Tensor) -> Tensor:
    return torch.tensor([1, 0], device=like.device)


def upgrade_gaussian(tensor: Any) -> None:
    """Format 1 has no count of choices in each tensor."""
    if "prior_choices" not in tensor._buffers:
        tensor.register_buffer("prior_choices", _one_choice(tensor.mean))


def before_loading_gaussian(tensor: Any, state_dict: State, prefix: str) -> None:
    if (saved := state_dict.get(f"{prefix}prior_seal")) is not None:
        own = _one_choice(saved) if tensor.prior_choices.is_meta else tensor.prior_choices
        state_dict.setdefault(f"{prefix}prior_choices", own)


def upgrade_head(head: Any, linear_head: type) -> None:
    """In format 1, `GaussianHead` was the linear head too."""
    if "width" not in vars(head):
        head.width = len(head.units)
        if head.hidden is None:
            head.__class__ = linear_head


def _with_exact_keys(keys: Tensor) -> Tensor:
    """Format 1 knows a row by its float32 values and its label only."""
    return torch.cat([keys, keys[:, :1]], 1)


def of_provenance(state: State) -> State:
    if "former_hashes" not in state:  # its tables may be views of a record that holds sketches
        state = {k: v.clone() if isinstance(v, Tensor) else v for k, v in state.items()}
        state["former_hashes"] = {}
    if "carriers" in state:
        state["gaussians"] = state.pop("carriers")
    if "prior_choices" not in state:
        return state
    state = state | {name: _with_exact_keys(state[name]) for name in ("seen", "held_out")}
    choices = state.pop("prior_choices")
    added = {"gaussians": [], "trained": state["seen"][:0], "head_was_learned": True}
    return {**state, **added, "_choices": choices}


def _is_format1(record: Tensor) -> bool:
    return bool(record[0] >= 0)  # it begins with a length


def _as_format2(record: Tensor) -> Tensor:
    seen, held_out, sketches = record[:3].tolist()
    end = 3 + 2 * (seen + held_out)
    keys = _with_exact_keys(record[3:end].reshape(-1, 2)).flatten()
    return torch.cat([record.new_tensor([-2, 1, seen, held_out, 0, sketches]), keys, record[end:]])


def with_former_hashes(record: Tensor, hashes: dict[str, str]) -> Tensor:
    """The record, behind the bytes of any such hashes."""
    if not hashes:
        return record
    pairs = bytes.fromhex("".join(now + former for now, former in hashes.items()))
    return torch.cat([record.new_tensor([_HAS_FORMER_HASHES, len(pairs), *pairs]), record])


def of_record(provenance: Any, record: Tensor) -> Tensor:
    """A saved record as `Provenance.as_tensor` gives it. What else it holds goes to `provenance`.

    Its sketches stay there only until the whole network is loaded: see `sketches`.
    """
    provenance.former_hashes = {}
    if record[0] == _HAS_FORMER_HASHES:
        end = 2 + int(record[1])
        hashes = [bytes(each).hex() for each in record[2:end].reshape(-1, 32).tolist()]
        provenance.former_hashes = dict(zip(hashes[::2], hashes[1::2], strict=True))
        return record[end:]
    if _is_format1(record):
        record = _as_format2(record)
    start, count = 6 + 3 * int(record[2:5].sum()), int(record[5])
    end = start + _SKETCH_SIZE * count
    if count:
        vars(provenance)["sketches"] = record[start:end].reshape(count, _SKETCH_SIZE)
    return torch.cat([record[:5], record.new_zeros(1), record[6:start], record[end:]])


def before_loading_network(net: Any, state_dict: State, prefix: str) -> None:
    record = state_dict.get(f"{prefix}provenance._extra_state")
    vars(net)[_OLD_SEAL] = record is not None and _is_format1(record)


def after_loading_network(net: Any) -> None:
    """Format 1's seal of the fixed tensors left out their rows, and tensors that are attributes."""
    if vars(net).pop(_OLD_SEAL) and net.fixed_seal.cpu().equal(seal(net.prior.fixed_tensors())):
        net.fixed_seal = net.prior._fixed_seal(net.provenance.fingerprint())


def upgrade_network(net: Any) -> None:
    if not net.provenance.gaussians:
        net._link_provenance()
        vars(net)[_OLD_SEAL] = True
        after_loading_network(net)
        net.prior.restore_marks()


def of_certificate(state: State) -> State:
    return {"details": {}, **state}


def of_conversion(state: State) -> State:
    return {"converter" if name == "twins" else name: value for name, value in state.items()}


def of_estimator(state: State) -> State:
    """With the default of each argument that was added after it was pickled."""
    added = {
        "rule": "vote",
        "by_class": False,
        "class_weight": None,
        "assume_independent": False,
        "allow_new_categories": False,
    }
    return added | state
