"""Whether a function still takes the calls that a release took."""

import importlib
import operator

from released_programs import arguments


def same(old, new):
    """Of two defaults. A function's own name is no part of a call."""
    return old in (None, new) or (old.startswith("<function") and new.startswith("<function"))


def keeps(old, new):
    """Whether every call that bound to the `old` arguments means the same with the `new` ones."""
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    known = {name for name, _, _ in old}
    return (
        [name for name, _, _ in new[: len(positional)]] == positional
        and all(name in by_name and same(default, by_name[name][1]) for name, _, default in old)
        and all(name in known or default or "VAR" in kind for name, kind, default in new)
    )


def broken(names):
    """Those of a fixture's `names` whose arguments have changed. A missing one raises."""
    found = []
    for name, old in names.items():
        module, _, attribute = name.partition(":")
        value = operator.attrgetter(attribute)(importlib.import_module(module))
        if old is not None and not keeps(old, arguments(value)):
            found.append(name)
    return found
