"""A certified single network as a file that runs without widegauss."""

import copy
import io
import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from widegauss._utils import writing
from widegauss._utils.writing import StrPath
from widegauss.certificates import Certificate
from widegauss.certificates.kind import declaration
from widegauss.certificates.wording import class_name, dependence
from widegauss.data.tensors import as_tensor
from widegauss.nn import SingleNet, TableEncoder, ThresholdRule
from widegauss.nn.fixed_model import hash_of
from widegauss.nn.single import made_up_batches
from widegauss.nn.threshold import scores

Shipped = SingleNet | ThresholdRule
Metadata = dict[str, str]
Runner = Callable[[Tensor], Tensor]
_PROBE_ROWS = 256
# Shares of the largest logit. A root near 0, as in `Power`, magnifies rounding many times.
_TOLERANCE, _TIE = 1e-2, 1e-4


def _of_rule(rule: ThresholdRule) -> Certificate:
    cert: Certificate = rule.certificate
    if hash_of(rule) != cert.weights_hash or rule.positive != cert.loss["positive"]:
        raise ValueError("the rule is not the one that was certified: it has been changed since")
    if isinstance(rule.model, SingleNet):
        rule.model.check_probes()
    return cert


def exported_certificate(net: Shipped, assume_independent: bool) -> Certificate:
    """The network's own. An earlier release issued some on dependent rows, with no declaration."""
    cert: Certificate = net.certified() if isinstance(net, SingleNet) else _of_rule(net)
    if declaration("assume_independent", assume_independent):
        return replace(cert, assume_independent=True)
    if (cert.copied_rows or cert.dependence) and not cert.assume_independent:
        raise ValueError(
            f"the network's certificate is in doubt. {' '.join(dependence(cert))} Train again on "
            "independent rows or with their groups; or, if you know that these were independent, "
            "pass assume_independent=True, which the file will state."
        )
    return cert


def export(net: Shipped, path: StrPath, *, x: Any = None, assume_independent: bool = False) -> None:
    """Writes a certified single network as a file that runs without widegauss.

    The file maps a batch of any size, from raw input to the net's outputs, and its metadata holds
    the certificate and the names. It is written only if it agrees with `net` on made-up rows.

    Args:
        net: the `net` of `certify_single` or `certify_threshold`.
        path: ends in .onnx, or in .pt2 for a torch program.
        x: more rows [rows, ...] on which the two must agree.
        assume_independent: for a stored certificate that has signs of dependent rows and no such
            declaration, which is otherwise refused.
    """
    writing.write_atomically(path, exported_content(net, path, x, assume_independent))


def exported_content(net: Shipped, path: StrPath, x: Any, assume_independent: bool) -> bytes:
    """What `export` writes to `path`."""
    if not isinstance(net, Shipped):
        raise TypeError(
            f"net is a {type(net).__name__}, but only a single network can ship under its bound: "
            "pass certify_single(...).net"
        )
    formats = {".onnx": _as_onnx, ".pt2": _as_pt2}
    suffix = Path(path).suffix.lower()
    if suffix not in formats:
        raise ValueError(f"the file name {Path(path).name!r} must end in .onnx or .pt2")
    metadata = _metadata(net, exported_certificate(net, assume_independent))
    with torch.device("cpu"):  # whatever the default is
        return _checked_file(copy.deepcopy(net).cpu().eval(), formats[suffix], metadata, x)


def _checked_file(
    net: Shipped, convert: Callable[..., tuple[bytes, Runner]], metadata: Metadata, x: Any
) -> bytes:
    batches = made_up_batches(net, _PROBE_ROWS)
    batches.append(batches[0][:1])
    if x is not None:
        batches += as_tensor("x", x).to("cpu", net.input_dtype).split(_PROBE_ROWS)
    rows = torch.export.Dim("rows")
    program = torch.export.export(net, (batches[0][:3].clone(),), dynamic_shapes=({0: rows},))
    content, run = convert(program, metadata, _output_name(net))
    with torch.no_grad():
        for batch in batches:
            _check_agreement(_agreeing(net, batch, run(batch)))
    return content


def _metadata(net: Shipped, cert: Certificate) -> Metadata:
    """Text, or JSON where the value is not text."""
    classes = net.out_features if isinstance(net, SingleNet) else len(cert.class_counts)
    classes = 0 if cert.real_targets else classes
    entries = {
        "bound": cert.bound,
        "confidence": cert.confidence,
        "assume_independent": cert.assume_independent,
        "cautions": cert.cautions(),
        "class_names": [class_name(cert, number) for number in range(classes)],
        **({"loss": cert.loss} if cert.loss else {}),
        "class_bounds": cert.class_bounds,
        "guarantee": str(cert),
        "data_hash": cert.data_hash,
        "weights_hash": cert.weights_hash,
        "input_shape": net.input_shape,
        "input_dtype": str(net.input_dtype).removeprefix("torch."),
    }
    if isinstance(net.scaler, TableEncoder):
        columns = net.scaler.schema["columns"]
        entries["target"] = net.scaler.schema["target"]
        entries["columns"] = [column["name"] for column in columns]
        entries["categories"] = {
            column["name"]: column["categories"]
            for column in columns
            if column["categories"] is not None
        }
        entries["dates"] = [column["name"] for column in columns if column.get("date_format")]
        entries["coding"] = (
            "A text goes in as its place in its column's categories, counted from 0, or as -1 if "
            "it is not listed. A date goes in as days since 1970-01-01 in UTC. In other columns, "
            "true is 1 and false is 0. An empty cell is NaN."
        )
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in entries.items()
    }


def _output_name(net: Shipped) -> str:
    if isinstance(net, ThresholdRule):
        return "decisions"
    return "outputs" if net.is_regression else "logits"


def _agreeing(net: Shipped, x: Tensor, exported: Tensor) -> Tensor:
    """For each row. A prediction may differ only where rounding decides it."""
    certified = net.logits(x) if isinstance(net, ThresholdRule) else net(x)
    largest = certified.abs().max()
    if isinstance(net, SingleNet) and net.is_regression:
        return ((exported - certified).abs() <= _TIE * largest).all(1)
    best, second = certified.topk(2).values.unbind(1)
    tied = best - second <= _TIE * largest
    if isinstance(net, ThresholdRule):
        near = (scores(certified, net.positive) - net.threshold).abs() <= _TIE * largest
        return (exported == net.decide(certified)) | near | (tied & (net.positive is None))
    close = ((exported - certified).abs() <= _TOLERANCE * largest).all(1)
    return close & ((exported.argmax(1) == certified.argmax(1)) | tied)


def _check_agreement(same: Tensor) -> None:
    if wrong := int((~same).sum()):
        raise ValueError(
            f"the exported network differs from the certified one on {wrong} of {len(same)} rows, "
            "so no file was written"
        )


def _as_pt2(
    program: torch.export.ExportedProgram, metadata: Metadata, _: str
) -> tuple[bytes, Runner]:
    # Without these checks it casts its input, as the network does, and runs on any device.
    for node in list(program.graph.nodes):
        if "_assert_tensor_metadata" in str(node.target):
            program.graph.erase_node(node)
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # with the paths of this machine
    program.graph_module.recompile()
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(
    program: torch.export.ExportedProgram, metadata: Metadata, output: str
) -> tuple[bytes, Runner]:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401  # torch needs it
    except ImportError as error:
        raise ImportError(f"ONNX needs {error.name}: pip install onnxruntime onnxscript") from None
    program = program.run_decompositions(_IN_ONNX_TERMS)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        converted = torch.onnx.export(
            program,
            input_names=["x"],
            output_names=[output],
            dynamic_shapes=({0: "rows"},),
            dynamo=True,
            verbose=False,
        )
    assert converted is not None
    for node in converted.model.graph:
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    converted.model.metadata_props.update(metadata)
    content = converted.model_proto.SerializeToString()
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise ValueError(
            f"ONNX Runtime cannot run this network, so write a .pt2: {error}"
        ) from None
    return content, lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def _in_float32(op: Any) -> Callable[..., Tensor]:
    def decomposed(x: Tensor, *args: Any, **options: Any) -> Any:
        if x.dtype != torch.float64:
            return NotImplemented
        return op(x.float(), *args, **options).double()

    return decomposed


_aten = torch.ops.aten
_FLOAT32_ONLY = (_aten.erf, _aten.special_ndtr, _aten.gelu, _aten.softplus)  # in ONNX Runtime
_IN_ONNX_TERMS: dict[Any, Callable[..., Tensor]] = {
    _aten.hypot.default: lambda a, b: (a * a + b * b).sqrt(),
    _aten.copysign.Tensor: lambda a, b: torch.where(b < 0, -a.abs(), a.abs()),
    **{op.default: _in_float32(op.default) for op in _FLOAT32_ONLY},
}
