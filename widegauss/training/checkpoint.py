"""The state of `fit` between two epochs."""

from typing import Any

import torch
from torch import nn

from widegauss._utils import files
from widegauss._utils.files import StrPath

FORMAT_VERSION = 1


def write(
    path: StrPath,
    trained: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Any,
    history: list[dict[str, float]],
) -> None:
    tensors = {
        f"parameter/{name}": value.data
        for name, value in trained.named_parameters()
        if value.requires_grad
    }
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"adam/{index}/{key}": value for key, value in state.items()}
    files.write_tensors(
        path, "checkpoint", FORMAT_VERSION, tensors, {"task": task, "history": history}
    )


def restore(
    path: StrPath, trained: nn.Module, optimizer: torch.optim.Optimizer, task: dict[str, Any]
) -> list[dict[str, float]]:
    """Loads the checkpoint if it was made for the same `task`, and returns its history."""
    tensors, header = files.read_tensors(path, "checkpoint", FORMAT_VERSION)
    if changed := [key for key, value in task.items() if header["task"].get(key) != value]:
        raise ValueError(f"{path} comes from a run that differs in: {', '.join(changed)}")
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, value in tensors.items():
        kind, _, rest = name.partition("/")
        if kind == "parameter":
            trained.get_parameter(rest).data.copy_(value)
        else:
            index, key = rest.split("/")
            state.setdefault(int(index), {})[key] = value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    return list(header["history"])
