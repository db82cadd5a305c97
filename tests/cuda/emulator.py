"""Builds the CUDA kernels for the CPU on the shim, and calls them as the bindings would."""

import shutil
import subprocess
import tempfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import torch
from toolchain import missing

from widegauss.formulas.adam import KlRole
from widegauss.native import build

SHIM = Path(__file__).parent / "shim"
SANITIZERS = {
    "none": ["-no-pie"],  # for speed; a kernel's address is then its symbol's
    "address": ["-fsanitize=address,alignment,bounds-strict", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0",
}


class EmulatorError(RuntimeError):
    """The emulator stopped. The message is its report."""


def _launcher():
    """Older sanitizers cannot start under the wide address randomisation of recent kernels."""
    fixed = [shutil.which("setarch") or "false", "--addr-no-randomize"]
    return fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []


def _compiler(sanitizer, folder):
    compiler = shutil.which("g++") or missing("the emulator needs g++")
    probe = folder / "probe"
    command = [compiler, *SANITIZERS[sanitizer], "-x", "c++", "-", "-o", probe]
    step = subprocess.run(command, input=b"int main() { _Float16 x = 0; }", capture_output=True)
    if step.returncode == 0:
        step = subprocess.run([*_launcher(), probe], env=OPTIONS, capture_output=True)
    if step.returncode != 0:
        missing(f"the emulator needs g++ 12 with its {sanitizer} sanitizer: {step.stderr[-300:]}")
    return compiler


def build_emulator(sanitizer, folder, sources=None, reuse=None):
    """The program. `sources` stands in for csrc/, and `reuse` maps names to compiled objects."""
    sources, reuse = sources or build.source_folder(), reuse or {}
    compiler, checks = _compiler(sanitizer, folder), SANITIZERS[sanitizer]
    common = [compiler, "-std=c++20", "-g1", "-fno-strict-aliasing", f"-I{SHIM}", f"-I{sources}"]
    flags = {path: ["-O1", *checks] for path in sorted((sources / "cuda").glob("*.cu"))}
    flags[SHIM / "driver.cpp"] = ["-O0", *checks]
    flags[SHIM / "runtime.cpp"] = ["-O1", "-fcf-protection=none"]
    objects = {
        f"{path.stem}.o": [*common, *extra, "-x", "c++", "-c", str(path), "-o", f"{path.stem}.o"]
        for path, extra in flags.items()
        if path.stem not in reuse
    }
    link = [compiler, *checks, *objects, *map(str, reuse.values()), "-o", build.LIBRARY]
    return build.run(build.Plan(objects, link), folder, folder / "build.log")


def _bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _describe(tensor, is_input, is_output):
    if tensor is None:
        return b"0 0 0 0 0 0 0 0\n"
    matrix = tensor if tensor.dim() == 2 else tensor.reshape(1, tensor.numel())
    fields = [matrix.element_size(), *matrix.shape, *matrix.stride(), matrix.storage_offset()]
    line = " ".join(map(str, [*fields, int(is_input), int(is_output)])) + "\n"
    return line.encode() + (_bytes(matrix).numpy().tobytes() if is_input else b"")


def _like(tensor, *shape):
    return torch.empty(shape, dtype=tensor.dtype)


def _gradients(tensors, needs):
    return [_like(t, *t.shape) if needs >> i & 1 else None for i, t in enumerate(tensors)]


def _dense(*tensors):
    return [t if t is None else t.contiguous() for t in tensors]


def _by_tensor(*lists):
    """The first of each list, then the second of each, and so on. A short list ends in None."""
    return _dense(*(t for row in zip_longest(*lists) for t in row))


class Emulator:
    """Has the ops of torch.ops.widegauss_cuda, on CPU tensors. The geometry is that of `Queue`.

    With `both_orders`, each call runs again with its blocks and threads in reverse order, and must
    give the same bits: that finds blocks that depend on each other.
    """

    def __init__(self, program, *, wanted_blocks=2048, grid_limit=2**31 - 1, both_orders=False):
        self.program, self.both_orders = program, both_orders
        self.wanted_blocks, self.grid_limit = wanted_blocks, grid_limit
        self.process = None

    def close(self):
        if self.process is not None:
            self.process.communicate()
            self.report.close()
            self.process = None

    def _start(self, **pipes):
        return subprocess.Popen([*_launcher(), self.program], env=OPTIONS, **pipes)

    def _exchange(self, request, size):
        if self.process is None:
            self.report = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = self._start(
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.report
            )
        with suppress(BrokenPipeError):  # it has stopped, and its report says why
            self.process.stdin.write(request)
            self.process.stdin.flush()
        reply = self.process.stdout.read(size + 1)
        if len(reply) <= size:
            status = self.process.wait()
            self.report.seek(0)
            message = f"exit status {status}\n{self.report.read().decode(errors='replace')}"
            self.close()
            raise EmulatorError(message)
        return reply

    def _run(self, op, dtype, inputs, outputs, integers, parameter=0.0, updated=()):
        """`updated` are those of the outputs that the kernel also reads."""
        results = [t for t in outputs if t is not None]
        sizes = [t.numel() * t.element_size() for t in results]
        matrices = [_describe(t, True, False) for t in inputs]
        matrices += [_describe(t, any(t is u for u in updated), True) for t in outputs]
        replies = set()
        for reverse in range(1 + self.both_orders):
            fields = [op, str(dtype).removeprefix("torch."), self.wanted_blocks, self.grid_limit]
            fields += [reverse, parameter, len(integers), *map(int, integers), len(matrices), ""]
            request = " ".join(map(str, fields)).encode() + b"".join(matrices)
            replies.add(self._exchange(request, sum(sizes)))
        if len(replies) > 1:
            raise EmulatorError(f"{op} depends on the order of its blocks or threads")
        parts = torch.frombuffer(bytearray(replies.pop()), dtype=torch.uint8).split([*sizes, 1])
        for result, part in zip(results, parts, strict=False):
            if part.numel():
                result.view(-1).view(torch.uint8).copy_(part)
        return results

    def activation_moments(self, mean, var, kind, parameter, central):
        out = _gradients((mean, var), 3)
        return self._run(
            "activation_moments", mean.dtype, (mean, var), out, (kind, central), parameter
        )

    def activation_moments_backward(self, *args):
        *tensors, kind, parameter, central, needs = args
        out, op = _gradients(tensors[2:], needs), "activation_moments_backward"
        return self._run(op, tensors[0].dtype, tensors, out, (kind, central), parameter)

    def layer_moments(self, mean, var, kind, parameter):
        out = [_like(mean, *mean.shape) for _ in range(3)]
        return self._run("layer_moments", mean.dtype, (mean, var), out, (kind,), parameter)

    def layer_moments_backward(self, *args):
        *tensors, kind, parameter, needs = args
        out, op = _gradients(tensors[3:], needs), "layer_moments_backward"
        return self._run(op, tensors[0].dtype, tensors, out, (kind,), parameter)

    def output_moments(self, *args):
        *layer, kind, parameter, diagonal = args
        shape = (len(layer[0]), len(layer[2]))
        out = [_like(layer[2], *shape), _like(layer[2], *shape, *(() if diagonal else shape[1:]))]
        return self._run("output_moments", layer[0].dtype, layer, out, (kind, diagonal), parameter)

    def output_moments_backward(self, grad_M, grad_Q, *args):
        *layer, kind, parameter, diagonal, needs = args
        tensors = (
            grad_M.contiguous(),
            (grad_Q if diagonal else grad_Q + grad_Q.mT).contiguous(),
            *layer,
        )
        out, op = _gradients(layer, needs), "output_moments_backward"
        return self._run(op, layer[0].dtype, tensors, out, (kind, diagonal), parameter)

    def _gram(self, op, variance, slope, G, diagonal, more, out, updated=()):
        inputs = (variance, slope, G.flatten(0, -2).contiguous(), *more)
        options = (G.shape[-2], G.dim() == 2, diagonal)
        self._run(op, variance.dtype, inputs, out, options, updated=updated)

    def weighted_gram(self, variance, slope, G, diagonal, *out):
        self._gram("weighted_gram", variance, slope, G, diagonal, (), out)

    def weighted_gram_backward(self, grad, variance, slope, G, diagonal, *out):
        incoming = [(grad if diagonal else grad + grad.mT).contiguous()]
        self._gram("weighted_gram_backward", variance, slope, G, diagonal, incoming, out, out[:1])

    def error_probability(self, *args):
        *tensors, points, log_correct, slopes = args
        M, Q = tensors[:2]
        out = [_like(M, len(M)), *_gradients((M, Q), 3 * slopes)]
        options = (1 if M.shape[1] == 2 else points, log_correct)
        return self._run("error_probability", M.dtype, tensors, out, options)

    def factored_error_probability(self, means, factor, seed, steps, *args):
        points, log_correct, slopes, first = args
        tensors = (means.contiguous(), factor.contiguous(), None, seed, steps)
        out = [_like(means, len(means)), *_gradients((means, factor), 3 * slopes)]
        options = (points, log_correct, first)
        return self._run("factored_error_probability", means.dtype, tensors, out, options)

    def diagonal_error_probability(self, M, D, target, points, log_correct, slopes):
        tensors = [t.contiguous() for t in (M, D, target)]
        out = [_like(M, len(M)), *_gradients((M, D), 3 * slopes)]
        return self._run("diagonal_error_probability", M.dtype, tensors, out, (points, log_correct))

    def independent_cross_entropy(self, M, D, target, ignore_index, fine, slopes):
        out = [_like(M, len(M)), *_gradients((M, D), 3 * slopes)]
        tensors = _dense(M, D, target)
        return self._run("independent_cross_entropy", M.dtype, tensors, out, (fine, ignore_index))

    def independent_probabilities(self, M, D, softmax, fine):
        op, out = "independent_probabilities", _gradients([M], 1)
        return self._run(op, M.dtype, _dense(M, D), out, (fine, softmax))[0]

    def independent_probabilities_backward(self, grad, M, D, p, softmax, fine):
        op, out = "independent_probabilities_backward", _gradients((M, D), 3)
        return self._run(op, M.dtype, _dense(M, D, grad, p), out, (fine, softmax))

    def _correlated(self, op, M, Q, D, normals, more, out, pairs, *options):
        tensors = _dense(M, Q, D if D.shape[1] else None, normals, *more)
        return self._run(op, M.dtype, tensors, out, (Q.shape[2], pairs, *options))

    def correlated_cross_entropy(self, M, Q, D, *args):
        *more, normals, ignore_index, pairs, slopes = args
        op, out = "correlated_cross_entropy", [_like(M, len(M)), *_gradients((M, Q, D), 7 * slopes)]
        return self._correlated(op, M, Q, D, normals, more, out, pairs, ignore_index)

    def correlated_softmax(self, M, Q, D, normals, tilts, pairs):
        out = _gradients([M] * 3, 7 if tilts else 3)
        more = tilts or [None] * 3
        return self._correlated("correlated_softmax", M, Q, D, normals, more, out, pairs)

    def correlated_softmax_backward(self, grad, M, Q, D, normals, pairs):
        op, out = "correlated_softmax_backward", _gradients((M, Q, D), 7)
        return self._correlated(op, M, Q, D, normals, [grad], out, pairs)

    def max_pool_moments(self, mean, var, rule, axes):
        out = [_like(mean, len(mean), *axes[::5]) for _ in range(2)]
        tensors, sizes = _dense(mean, var, rule), (*mean.shape, *axes)
        return self._run("max_pool_moments", mean.dtype, tensors, out, sizes)

    def max_pool_moments_backward(self, grad_mean, grad_var, mean, var, rule, axes):
        tensors, sizes = _dense(mean, var, rule, grad_mean, grad_var), (*mean.shape, *axes)
        out = _gradients((mean, var), 3)
        return self._run("max_pool_moments_backward", mean.dtype, tensors, out, sizes)

    def _invert(self, risk, budget, single, cost, examples):
        tensors, out = (risk.contiguous(), budget.contiguous()), _gradients([risk] * 3, 7)
        options = (risk.numel(), single, examples)
        return self._run("kl_inverse", risk.dtype, tensors, out, options, cost)

    def kl_inverse(self, risk, budget, single):
        return self._invert(risk, budget, single, 0.0, 0)

    def invkl_objective(self, risk, kl, cost, examples):
        return self._invert(risk, kl, False, cost, examples)

    def total_gaussian_kl(self, means, *lists):
        out = [*[None, None] * len(means), _like(means[0])]
        inputs = _by_tensor(means, *lists)
        return self._run("total_gaussian_kl", means[0].dtype, inputs, out, [len(means)])[0]

    def total_gaussian_kl_backward(self, grad_out, means, ratios, *priors):
        grad_means, grad_ratios = _gradients(means, -1), _gradients(ratios, -1)
        inputs, out = (
            [grad_out, *_by_tensor(means, ratios, *priors)],
            _by_tensor(grad_means, grad_ratios),
        )
        self._run("total_gaussian_kl_backward", grad_out.dtype, inputs, out, [len(means)])
        return [*grad_means, *grad_ratios]

    def adam(self, kl_weight, values, grads, averages, squares, *rest):
        *priors, roles, steps, rates = rest
        remaining = zip(*priors, strict=True)
        priors = [next(remaining) if role == KlRole.MEAN else (None, None) for role in roles]
        rates = torch.tensor(rates, dtype=torch.float64).unbind()
        inputs = [kl_weight, *_by_tensor(rates, grads, *zip(*priors, strict=True))]
        state = _by_tensor([t.detach() for t in values], averages, squares)
        out, options = [*state, _like(kl_weight)], [*roles, *steps]
        return self._run("adam", kl_weight.dtype, inputs, out, options, updated=state)[-1]

    def _kl(self, op, incoming, operands, out):
        size = next((t.numel() for t in operands if t.dim()), 1)
        layout = (size, *[t.dim() > 0 for t in operands])
        return self._run(op, operands[0].dtype, (*incoming, *operands), out, layout)

    def gaussian_kl(self, *operands):
        return self._kl("gaussian_kl", (), operands, [_like(operands[0])])[0]

    def gaussian_kl_backward(self, grad_out, *args):
        *operands, needs = args
        return self._kl("gaussian_kl_backward", (grad_out,), operands, _gradients(operands, needs))

    def standard_normal(self, seed, where, rows, count, units, dtype):
        out = [torch.empty(rows, count, units, dtype=dtype)]
        return self._run("standard_normal", dtype, (seed,), out, (rows, units, *where, count))[0]

    def conditional_moments(self, *args):
        *tensors, where, count, kind, parameter = args
        mean = tensors[0]
        out = [_like(mean, len(mean), count, len(tensors[2])) for _ in range(2)]
        options = (kind, *where, count)
        return self._run("conditional_moments", mean.dtype, tensors, out, options, parameter)
