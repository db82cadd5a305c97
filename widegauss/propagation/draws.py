"""The outputs of the real noisy model, which `propagate` approximates."""

from contextlib import nullcontext

import torch
from torch import Tensor

from widegauss.propagation.problem import Problem
from widegauss.propagation.rules.dropout import DropoutOn
from widegauss.propagation.trees import mapped


def _drawn(means: dict, stds: dict) -> dict:
    """Copies, since the model may write to them."""
    return {
        key: mean.addcmul(stds[key], torch.randn_like(mean))
        if key in stds
        else mapped(Tensor.clone, mean)
        for key, mean in means.items()
    }


@torch.no_grad()
def draw_outputs(problem: Problem, draws: int, seed: int | None) -> Tensor:
    """[draws, B, q]. With a `seed`, torch's generators are left as they were."""
    gpus = {tensor.device for tensor in problem.tensors if tensor.is_cuda}
    with torch.random.fork_rng(gpus, enabled=seed is not None, device_type="cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
        outputs = []
        for _ in range(draws):
            state = _drawn(problem.state, problem.weight_stds)
            inputs = _drawn(problem.inputs, problem.input_stds)
            with DropoutOn() if problem.dropout else nullcontext():
                outputs.append(problem.call(state, inputs))
    return torch.stack(outputs)
