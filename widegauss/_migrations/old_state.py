"""Brings the pickles and state dictionaries of earlier releases up to date.

The classes call these from `__setstate__` and `_load_from_state_dict`. Each leaves a current state
as it is.
"""

from typing import Any

import torch
from torch import Tensor

from widegauss._migrations.old_records import PENDING, is_format1
from widegauss._utils.hashing import seal

State = dict[str, Any]
_OLD_SEAL = "_has_format1_seal"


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


def before_loading_network(net: Any, state_dict: State, prefix: str) -> None:
    record = state_dict.get(f"{prefix}provenance._extra_state")
    vars(net)[_OLD_SEAL] = record is not None and is_format1(record)


def after_loading_network(net: Any) -> None:
    """Format 1's seal of the fixed tensors left out their rows, and tensors that are attributes."""
    if vars(net).pop(_OLD_SEAL) and net.fixed_seal.cpu().equal(seal(net.prior.fixed_tensors())):
        net.fixed_seal = net.prior._fixed_seal(vars(net.provenance)[PENDING].fingerprint())


def link_network(net: Any) -> bool:
    """Whether it is a pickle of format 1, which is now as if its state had just been loaded."""
    if net.provenance.gaussians:
        return False
    net._link_provenance()
    vars(net)[_OLD_SEAL] = True
    return True


def of_certificate(state: State) -> State:
    return {"details": {}, "loss": {}, **state}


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
