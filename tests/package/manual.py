"""Running the blocks of a page of the manual."""

import re
import shlex

import torch
from commandline import succeeds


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
        for command in re.findall(r"^\$ (.*)", code, re.MULTILINE):
            succeeds(*shlex.split(command, comments=True)[1:])
    return len(runnable(page))
