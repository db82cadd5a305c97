"""Writes fitted numbers, such as a table of rows for each precision, as C++ and as Python."""

import subprocess
from pathlib import Path

import mpmath as mp

ROOT = Path(__file__).resolve().parents[1]
Row = tuple[mp.mpf, ...]
Tables = dict[str, list[Row]]  # for "float32", then "float64"


def literals(rows: list[Row], brackets: str) -> str:
    opening, closing = brackets
    return "".join(f"{opening}{', '.join(repr(float(x)) for x in row)}{closing},\n" for row in rows)


def write_cpp(path: str, heading: str, body: str) -> None:
    (ROOT / path).write_text(
        f'// {heading}\n#pragma once\n\n#include "math/scalar.h"\n\nnamespace wg {{\n\n{body}'
        "\n\n}  // namespace wg\n"
    )
    subprocess.run(["clang-format", "-i", ROOT / path], check=True)


def write_python(path: str, heading: str, body: str) -> None:
    (ROOT / path).write_text(f'"""{heading}"""\n\n{body}')
    subprocess.run(["ruff", "format", ROOT / path], check=True)


def write_header(
    path: str,
    heading: str,
    tables: Tables,
    struct: str,
    columns: str,
    function: str,
    more: str = "",
) -> None:
    """`function(i)` gives row i as a `struct`. `more` is C++ that goes before them."""
    single, double = (
        f"{{static constexpr {struct}<T> table[] = {{\n{literals(rows, '{}')}}};\n"
        "return table[i];}"
        for rows in tables.values()
    )
    counts = " : ".join(str(len(rows)) for rows in tables.values())
    body = (
        f"{more}template <class T> struct {struct} {{T {columns};}};\n\n"
        f"template <class T> inline constexpr int k{struct}s = is_single<T> ? {counts};\n\n"
        f"template <class T> WG_INLINE {struct}<T> {function}(int i) {{\n"
        f"if constexpr (is_single<T>) {single} else {double}}}"
    )
    write_cpp(path, heading, body)


def write_module(
    path: str, heading: str, tables: Tables, name: str, columns: str, more: str = ""
) -> None:
    """`name` maps a dtype to its rows. `more` is Python that goes before it."""
    entries = "".join(f"torch.{key}: [\n{literals(rows, '()')}],\n" for key, rows in tables.items())
    write_python(path, heading, f"import torch\n\n{more}# {columns}\n{name} = {{\n{entries}}}\n")
