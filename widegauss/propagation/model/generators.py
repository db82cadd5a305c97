"""Random numbers that a seed fixes, and that leave torch's own generator alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from widegauss._utils.precision import float64_device
from widegauss.ops.sampling import Draws

Generators = Callable[[torch.device], torch.Generator]


def seeded(*key: int) -> Generators:
    @functools.cache
    def on(device: torch.device) -> torch.Generator:
        entropy = np.random.SeedSequence([*key, device.type == "cpu", device.index or 0])
        return torch.Generator(device).manual_seed(int(entropy.generate_state(1, np.uint64)[0]))

    return lambda device: on(torch.empty(0, device=device).device)  # "cuda" is "cuda:0"


def normals(seed: int, stream: int, numbers: range, shape: Sequence[int], like: Tensor) -> Tensor:
    """[len(numbers), *shape]. A draw does not depend on which others are made with it."""
    size, device = math.prod(shape), float64_device(like.device)
    key = torch.full((), seed - 2**63, dtype=torch.int64, device=device)
    four_at_a_time = Draws(key, count=4, example=numbers.start)  # as Philox makes them
    drawn = four_at_a_time.normals(stream, len(numbers), -(-size // 4), like.dtype)
    return drawn.flatten(1)[:, :size].reshape(len(numbers), *shape).to(like.device)


def spread_out(shape: Sequence[int], like: Tensor, stream: int = 0) -> Tensor:
    """Fixed numbers between 1 and 2, with no pattern."""
    return 1 + normals(0, stream, range(1), shape, like)[0].sigmoid()


def _draws_numbers(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and recurrent layers have the tag of a random op even with their dropout off."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = {each.name: each.default_value for each in op._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    switches = ("dropout_p", "dropout", "train", "training")
    return all(given.get(name) is None or given[name] for name in switches)


def _with_generator(op: Any) -> Any:
    """The overload of `op` that takes a generator as well, or None."""
    wanted = {each.name for each in op._schema.arguments} | {"generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    fitting = (o for o in (op, *overloads) if {a.name for a in o._schema.arguments} == wanted)
    return next(fitting, None)


class OwnGenerators(TorchDispatchMode):
    """The random numbers that this thread draws come from `generators`, and not from torch's.
    It keeps their `count`."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self.generators, self.count = generators, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled in here, and skipping would import it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _draws_numbers(op, args, kwargs):
            return op(*args, **kwargs)
        result = self._drawn(op, args, kwargs)
        self.count += max((result[0] if isinstance(result, tuple) else result).numel(), 1)
        return result

    def _drawn(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        placed = args[0].device if args and isinstance(args[0], Tensor) else "cpu"
        generator = self.generators(torch.device(kwargs.get("device") or placed))
        if op is torch.ops.aten.native_dropout.default:
            input, rate = args[:2]
            kept = torch.empty_like(input).bernoulli_(1 - rate, generator=generator)
            return input * kept / (1 - rate if rate < 1 else 1), kept.bool()
        if (overload := _with_generator(op)) is None:
            raise ValueError(
                f"the model draws random numbers inside {op}, which takes no generator, so "
                "propagate cannot repeat them: call model.eval(), or remove the random layer"
            )
        before = [each.name for each in overload._schema.arguments].index("generator")
        return overload(*args[:before], **{**kwargs, "generator": generator})
