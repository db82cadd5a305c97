"""A GPU for machines that have none: tensors that report cuda:0, and keep their values on the CPU.

Under `PretendGpu`, Python takes the branches that it takes for a real GPU, and a library such as
the emulator serves the fused ops. As on a GPU, an op refuses tensors from both devices. Each op is
logged, and so is each point at which the host would wait.
"""

import traceback
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from widegauss.native import loader

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
# The device that torch's C++ sees. Autograd would ask the driver for a real GPU's streams.
STAND_IN = torch.device("meta", 1)
aten, KEYS = torch.ops.aten, torch.DispatchKey
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The size of their result, or a check of it, is read back from the GPU.
READ_BACK = {
    aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.bincount,
    aten._unique2, aten.unique_consecutive, aten.unique_dim, aten._linalg_check_errors,
    aten.repeat_interleave,
}  # fmt: skip

# Stand-ins for what only a GPU has.
ON_HOST = {aten.mm.dtype_out: lambda a, b, dtype, out: torch.mm(a.to(dtype), b.to(dtype), out=out)}


def _reported_device(tensor):
    device = torch._C.TensorBase.device.__get__(tensor)
    return GPU if device == STAND_IN else device


def _to(tensor, *args, **kwargs):
    def translated(arg):
        names_gpu = isinstance(arg, str | torch.device) and torch.device(arg).type == "cuda"
        return STAND_IN if names_gpu else arg

    return torch._C.TensorBase.to(tensor, *map(translated, args), **tree_map(translated, kwargs))


# These go on every tensor, since the wrappers that torch.func makes are of no subclass.
DISGUISE = {
    "device": property(_reported_device),
    "is_cuda": property(lambda tensor: tensor.device == GPU),
    "is_meta": property(lambda tensor: tensor.device.type == "meta"),
    "to": _to,
    "cuda": lambda tensor: tensor.to(GPU),
}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=STAND_IN
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnGpu({self.held})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return PretendGpu.current.__torch_dispatch__(op, types, args, kwargs)


def held(tree):
    return tree_map_only(OnGpu, lambda tensor: tensor.held, tree)


def on_gpu(tree):
    return tree_map_only(torch.Tensor, OnGpu, tree)


class Served:
    """`library` in the shape of torch.ops.widegauss_cuda."""

    def __init__(self, library, calls):
        self.library, self.calls = library, calls

    def __getattr__(self, name):
        op = partial(self._call, name, getattr(self.library, name))
        op.default = op
        return op

    def _call(self, name, op, *args):
        assert all(t.is_cuda for t in tree_leaves(args) if isinstance(t, torch.Tensor)), name
        self.calls.append(name)
        with torch.utils._python_dispatch._disable_current_modes():
            return on_gpu(op(*held(args)))


class PretendGpu(TorchDispatchMode):
    """`library` has the CUDA library's ops, on CPU tensors. Without one, the reference runs.

    `ops` lists what was dispatched for the GPU but views, a fused op counting once; `launches`
    lists the calls into the library; and `waits` says where the host would have waited.
    """

    current = None

    def __init__(self, library=None):
        super().__init__()
        self.ops, self.launches, self.waits = [], [], []
        self.served = library and Served(library, self.launches)
        self.depth, self.undo = 0, []

    def __enter__(self):
        if PretendGpu.current is None:
            self.undo.append(self._patch())
        else:
            self.undo.append(ExitStack())
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.undo.pop().close()

    def _patch(self):
        undo = ExitStack()
        backend = loader.Backend(self.served, "the GPU is pretended", warned=True)
        undo.enter_context(mock.patch.object(PretendGpu, "current", self))
        undo.enter_context(mock.patch.dict(loader._backends, {GPU: backend}))
        undo.enter_context(mock.patch.multiple(torch.Tensor, **DISGUISE))
        # Or `net.double()` would set each parameter's `data`, and leave what it holds as it was.
        undo.enter_context(
            mock.patch.object(torch.__future__, "_overwrite_module_params_on_conversion", True)
        )
        # Random ops on the GPU draw from the CPU's generator, so both devices see the same draws.
        undo.enter_context(
            mock.patch.multiple(
                torch.cuda,
                _lazy_init=lambda: None,
                current_device=lambda: 0,
                default_generators=(torch.default_generator,),
                get_rng_state=lambda device: torch.get_rng_state(),
                set_rng_state=lambda state, device: torch.set_rng_state(state),
                is_current_stream_capturing=lambda: False,
                synchronize=lambda *_: self._wait("synchronize"),
            )
        )
        # torch.tensor(..., device="cuda") is then made on the CPU, and copied by a visible op.
        undo.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        return undo

    def _wait(self, what):
        ours = [frame for frame in traceback.extract_stack() if "/widegauss/" in frame.filename]
        self.waits.append(f"{what} at {ours[-1].filename}:{ours[-1].lineno}" if ours else str(what))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        from_gpu, named = any(t.is_cuda for t in tensors), kwargs.get("device")
        to_gpu = from_gpu if named is None else named.type == "cuda" or named == STAND_IN
        if not (from_gpu or to_gpu):
            return op(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:
                return op._op_dk(KEYS.CompositeImplicitAutograd, *args, **kwargs)
        if self.depth == 0 and not op.is_view:
            self.ops.append(str(op.overloadpacket))
        if op.namespace == "widegauss":
            return self._run_fused(op, args, kwargs)
        if op.overloadpacket is aten.copy_:
            to_gpu = args[0].is_cuda
        self._check(op, args, kwargs, tensors, to_gpu)
        on_host = {**kwargs, "device": HOST} if named else kwargs
        results = ON_HOST.get(op, op)(*held(args), **held(on_host))
        if not to_gpu:
            return results
        if not any(r.alias_info for r in op._schema.returns):
            return on_gpu(results)
        return return_and_correct_aliasing(op, args, kwargs, on_gpu(results))

    def _run_fused(self, op, args, kwargs):
        """Runs the op's own Python, which picks a back end."""
        self.depth += 1
        try:
            with self, torch.overrides.enable_reentrant_dispatch():
                return op._op_dk(KEYS.CompositeExplicitAutograd, *args, **kwargs)
        finally:
            self.depth -= 1

    def _check(self, op, args, kwargs, tensors, to_gpu):
        packet, on_host = op.overloadpacket, [t for t in tensors if not t.is_cuda]
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != "cuda":
            raise RuntimeError(f"{op} on a GPU needs a generator there")
        if packet in COPIES:
            crosses = bool(on_host) or not to_gpu
            blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
            if crosses and blocking:
                self._wait(op)
        elif packet in INDEXING:
            indices = [index for index in args[1] if index is not None]
            if not args[0].is_cuda:
                raise RuntimeError(f"{op}: indices on a GPU cannot index a tensor on the CPU")
            if any(not index.is_cuda or index.dtype == torch.bool for index in indices):
                self._wait(op)
        elif packet in READ_BACK:
            self._wait(op)
        elif "device" not in kwargs and any(t.dim() > 0 for t in on_host):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
