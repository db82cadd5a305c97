"""The commands that a page of the manual shows, and running its blocks."""

import re
import shlex

import torch
from commandline import succeeds
from processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_COMMAND = r"(?:[A-Z_]+=\S+ )*(?:python3?|widegauss|pytest|pip|torchrun) "


def _without_comment(line):
    return re.sub(r"\s+#.*", "", line)


def console_commands(text):
    return [_without_comment(line) for line in re.findall(r"^\$ (.*)", text, re.MULTILINE)]


def commands(page):
    """Each line of its `sh` blocks, and each command that is indented or inline."""
    text, block = page.read_text(), re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
    scripts = [code for language, code in block.findall(text) if language in ("sh", "bash")]
    lines = [_without_comment(line) for code in scripts for line in code.splitlines()]
    prose = block.sub("", text)
    indented = re.findall(rf"^    ({_COMMAND}.*)", prose, re.MULTILINE)
    inline = [" ".join(span.split()) for span in re.findall("`([^`]+)`", prose)]
    return [
        *(line for line in lines if line and not line.startswith("export ")),
        *indented,
        *(span for span in inline if re.match(_COMMAND, span)),
    ]


def runnable(page):
    block = r"^```(python|toml|console)\n(.*?)^```"
    return re.findall(block, page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page, folder, monkeypatch):
    """Runs them in order, and counts them. A TOML block's first line names its file."""
    monkeypatch.chdir(folder)
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    for language, code in runnable(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "toml":
            (folder / code.split()[1]).write_text(code)
        for command in console_commands(code):
            succeeds(*shlex.split(command)[1:])
    return len(runnable(page))
