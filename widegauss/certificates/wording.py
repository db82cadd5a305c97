"""The sentences that certificates of every kind share."""

import math
import textwrap

from widegauss._utils.text import percent, rounded_up, significant
from widegauss.certificates.kind import Kind
from widegauss.certificates.record import Record
from widegauss.data.unseen import Evidence

_GIVEN_UP = 0.75  # of a class's rows, missed
_MOST_NAMED = 20
_WIDTH = 100
_ON_TRUST = (
    "That these {units} are new to the network rests on the user's word: they are declared fresh, "
    "and no record of what it learned from confirms that."
)
_NOT_INDEPENDENT = "they are not independent, and this bound does not hold."
_ASSUMED = "That the rows are an independent sample is the user's declaration (assume_independent)"
_UNSEEN_DEPENDENCE = (
    "That the {units} are independent is an assumption: some dependence, as in a shuffled time "
    "series, looks just like an independent sample of another population."
)
_REPLAYED = "The seed was given: this holds only if it was picked without regard to the result."


def class_name(cert: Record, number: int) -> str:
    return cert.class_names[number] if cert.class_names else str(number)


def independence(cert: Record) -> list[str]:
    """The user's declaration of it, if any, which stands beside the bound wherever that goes."""
    if not cert.assume_independent:
        return []
    doubted = (
        ", made against signs that they are not" if cert.copied_rows or cert.dependence else ""
    )
    return [f"{_ASSUMED}{doubted}."]


def guarantee(cert: Record) -> str:
    return " ".join([Kind.of(cert.method).guarantee(cert), *independence(cert)])


def assumptions(cert: Record) -> list[str]:
    units = "groups" if "groups" in cert.details else "examples"
    count = cert.details.get("groups", cert.examples)
    return [
        f"The {count:,} counted {units} were drawn independently from one distribution.",
        f"New {units} come from that same distribution.",
        f"The bound is on the average {cert.risk_name}: it promises nothing about any one "
        "prediction.",
    ]


def declarations(cert: Record) -> list[str]:
    if cert.prior_choices == 1:
        found = [
            "Nothing that was fixed before training was chosen by its result on these examples."
        ]
    else:
        chosen = "network" if cert.method in ("held_out", "grouped", "threshold") else "prior"
        found = [
            f"The {chosen} is one of at most 2^{math.log2(cert.prior_choices):.4g}, all fixed "
            "without these examples."
        ]
    if cert.loss:
        what = "rate and its level were" if cert.method == "threshold" else "loss was"
        found.append(f"The {what} chosen beforehand, and not by any result on these examples.")
    units = "groups" if "groups" in cert.details else "rows"
    if cert.evidence == Evidence.DECLARED:
        found.append(_ON_TRUST.format(units=units))
    elif cert.evidence == Evidence.NOTHING_SEEN:
        found.append("No weight or scaler that counts as fixed has seen these examples.")
    else:
        found.append("The prior saw no rows of this sample but those that it records.")
    found += independence(cert) or [_UNSEEN_DEPENDENCE.format(units=units)]
    return [*found, *([_REPLAYED] if cert.replayed else [])]


def unpaid_models(cert: Record) -> str:
    return (
        "Other models were tried on these rows in the same process, and the bound does not pay "
        f"for {cert.unpaid_models:,} of them. If this one was kept for its result, the bound does "
        "not hold: certify it with prior_choices set to the number of models tried, or on new rows."
    )


def dependence(cert: Record) -> list[str]:
    copies = f"{cert.copied_rows:,} rows repeat others, as if copied. If they were,"
    signs = [f"{sign} If the rows are what this suggests," for sign in cert.dependence]
    return [f"{sign} {_NOT_INDEPENDENT}" for sign in [copies] * bool(cert.copied_rows) + signs]


def cautions(cert: Record) -> list[str]:
    errors = () if cert.loss else cert.class_errors
    lost = [number for number, missed in enumerate(errors) if missed >= _GIVEN_UP]
    found = [
        f"The network has given up class {class_name(cert, number)}: it misses "
        f"{cert.class_errors[number]:.0%} of its {cert.class_counts[number]:,} examples."
        for number in lost[:_MOST_NAMED]
    ]
    if rest := lost[_MOST_NAMED:]:
        names = ", ".join(class_name(cert, number) for number in rest)
        found.append(f"It has also given up the classes {names}.")
    if cert.unpaid_models:
        found.append(unpaid_models(cert))
    return found + dependence(cert)


def _figures(cert: Record) -> list[tuple[str, str]]:
    left_out = f", without the {cert.excluded:,} that the prior saw" if cert.excluded else ""
    lines = [("bound", rounded_up(cert.bound)), *Kind.of(cert.method).figures(cert).items()]
    lines.append(("examples", f"{cert.examples:,}{left_out}"))
    if cert.class_counts and not cert.loss:
        most = max(cert.class_counts)
        error, name = 1 - most / cert.examples, class_name(cert, cert.class_counts.index(most))
        lines.append(
            (
                "baseline",
                f"{error:.5f} ({error:.1%}), by always guessing the commonest class, {name}",
            )
        )
    for number, bound in enumerate(cert.class_bounds):
        share, count = cert.class_errors[number], cert.class_counts[number]
        figure = f"{percent(bound)} ({share:.1%} of {count:,} examples)"
        if cert.loss:
            figure = f"{significant(bound)} ({share * cert.loss['high']:.4g} on {count:,} examples)"
        lines.append((f"class {class_name(cert, number)}", f"at most {figure}"))
    return lines


def text(cert: Record) -> str:
    item = textwrap.TextWrapper(_WIDTH, "  - ", "    ", break_on_hyphens=False)
    return "\n".join(
        [
            textwrap.fill(guarantee(cert), _WIDTH),
            *(f"  {label:<15} {figure}" for label, figure in _figures(cert)),
            *(textwrap.fill(note, _WIDTH) for note in cautions(cert)),
            "Declared, and not checked:",
            *map(item.fill, declarations(cert)),
        ]
    )
