"""Tables whose rows depend on each other, and independent ones that look as if they might."""

import numpy as np
import pandas as pd


def measured(random, rows=2000, columns=6):
    """No classifier errs less than 30% of the time."""
    frame = pd.DataFrame(random.normal(size=(rows, columns)).round(3)).add_prefix("m")
    return frame.assign(y=((frame["m0"] > 0) ^ (random.random(rows) < 0.3)).astype(int))


def counts(random, rows=2000, sizes=(60, 70, 9, 50), rare=0.06):
    frame = pd.DataFrame(random.integers(sizes, size=(rows, len(sizes)))).add_prefix("n")
    return frame.assign(y=(random.random(rows) < rare).astype(int))


def repeated(random, frame, times):
    return frame.iloc[random.permutation(np.repeat(range(len(frame)), times))].copy()


def oversampled(random):
    frame = counts(random)
    return repeated(random, frame, np.where(frame["y"], random.poisson(12, len(frame)), 1))


def joined(random):
    times = np.where(random.random(900) < 0.04, random.integers(5, 40, 900), 1)
    return repeated(random, measured(random, 900), times)


def numbered(frame):
    return frame.assign(Id=range(100, 100 + 10 * len(frame), 10))


def visits(random, patients=200, each=10, spread=0.2):
    frame = measured(random, patients).assign(patient=random.permutation(patients))
    frame = repeated(random, frame, 1 + random.poisson(each - 1, patients))
    frame.iloc[:, :6] += (spread * random.normal(size=(len(frame), 6))).round(3)
    return frame


def series(random, rows=2000, memory=0.98):
    state = random.normal(size=(rows, 7))
    for step in range(1, rows):
        state[step] = memory * state[step - 1] + (1 - memory**2) ** 0.5 * state[step]
    return pd.DataFrame(state[:, :6]).add_prefix("m").assign(y=(state[:, 6] > 0).astype(int))


def windows(random):
    signal = random.normal(size=1540).cumsum()
    frame = pd.DataFrame(np.lib.stride_tricks.sliding_window_view(signal, 8)[:1500]).add_prefix("m")
    return frame.assign(y=(signal[40:] > signal[7:1507]).astype(int))


def interpolated(random, frame, times, neighbours=5):
    """With `times` new rows for each of class 1, as SMOTE makes them, and shuffled."""
    rare = frame[frame["y"] == 1].to_numpy(float)
    nearest = np.square(rare[:, None] - rare).sum(2).argsort(1)[:, 1 : neighbours + 1]
    starts = random.integers(len(rare), size=int(times * len(rare)))
    ends = nearest[starts, random.integers(neighbours, size=len(starts))]
    made = rare[starts] + random.random((len(starts), 1)) * (rare[ends] - rare[starts])
    made = pd.DataFrame(made, columns=frame.columns).assign(y=1)
    return repeated(random, pd.concat([frame, made]), 1)


def with_rare_class(random, columns=6):
    return measured(random, 800, columns).assign(y=(random.random(800) < 0.06).astype(int))


def whole_numbers(random):
    frame = with_rare_class(random, 8)
    frame.iloc[:, :8] = (frame.iloc[:, :8] * [3, 5, 300, 500, 800, 2000, 5000, 9000]).round()
    return frame


def shops(random):
    """A shop settles the label, and has one measurement of its own."""
    shop, own = random.integers(80, size=2000), random.normal(size=(80, 2))
    frame = measured(random).assign(shop=shop, north=own[shop, 0])
    return frame.assign(y=(own[shop, 1] > 0).astype(int))


def herd(random, animals, each):
    """Only the label is an animal's own."""
    frame = measured(random, animals * each, 3).assign(animal=np.arange(animals).repeat(each))
    return frame.assign(y=random.permutation(np.arange(animals) % 3)[frame["animal"]])


def answers(random, questions, levels):
    """Each of 120 people answers six times, and changes a few answers."""
    frame = repeated(random, counts(random, 120, (levels,) * questions, rare=0.5), 6)
    changed = random.random((720, questions)) < 0.08
    frame.iloc[:, :-1] = (frame.iloc[:, :-1] + changed) % levels
    return frame


def oversampled_coarse(random):
    frame = counts(random, 800, (2, 3, 3, 4, 4, 5), rare=0.05)
    return repeated(random, frame, np.where(frame["y"], random.poisson(15, 800), 1))


# Each table, and words that its refusal must hold.
DEPENDENT = {
    "oversampled integers": (oversampled, "repeat others.*class_weight"),
    "a join": (joined, "repeat others.*a join"),
    "numbered copies": (
        lambda r: numbered(repeated(r, measured(r, 500), 3)),
        "all but the column 'Id'.*--drop",
    ),
    "numbered oversampling": (lambda r: numbered(oversampled(r)), "all but the column 'Id'"),
    "sorted, then numbered": (
        lambda r: numbered(measured(r).sort_values("y")),
        "'Id' numbers the rows.*--drop",
    ),
    "sorted, numbered and shuffled": (
        lambda r: repeated(r, numbered(counts(r).sort_values("y")), 1),
        "'Id' numbers the rows",
    ),
    "visits": (visits, "column 'patient'.*--group"),
    "few visits": (lambda r: visits(r, 600, 3), "column 'patient'"),
    "ten patients": (lambda r: visits(r, 10, 60).assign(y=lambda t: t["patient"] % 2), "'patient'"),
    "shops": (shops, "share their label.*--group"),
    "a herd": (lambda r: herd(r, 60, 12), "'animal' share their label"),
    "a small herd": (lambda r: herd(r, 14, 50), "'animal' share their label"),
    "yes-or-no answers": (lambda r: answers(r, 30, 2), "small clusters"),
    "graded answers": (lambda r: answers(r, 14, 5), "small clusters"),
    "oversampled coarse columns": (oversampled_coarse, "repeat others"),
    "interpolated, to one decimal": (
        lambda r: interpolated(r, with_rare_class(r, 8), 12).round(1),
        "SMOTE",
    ),
    "nameless visits": (lambda r: visits(r).drop(columns="patient"), "small clusters.*--group"),
    "jittered copies": (
        lambda r: visits(r, 500, 4, 0.02).drop(columns="patient"),
        "small clusters",
    ),
    "a series": (series, "time series.*Sorting.*--group"),
    "a series with its time": (
        lambda r: series(r).assign(time=r.random(2000).cumsum()),
        "time series",
    ),
    "overlapping windows": (windows, "overlapping windows"),
    "interpolated": (lambda r: interpolated(r, with_rare_class(r), 15), "SMOTE.*class_weight"),
    "a few interpolated": (lambda r: interpolated(r, with_rare_class(r, 3), 0.6, 3), "SMOTE"),
    "interpolated and rounded": (
        lambda r: interpolated(r, with_rare_class(r, 20), 4).round(2),
        "SMOTE",
    ),
    "interpolated whole numbers": (lambda r: interpolated(r, whole_numbers(r), 8).round(), "SMOTE"),
    "interpolated, with codes": (
        lambda r: interpolated(r, with_rare_class(r), 4).assign(
            z=lambda t: r.integers(40, size=len(t))
        ),
        "SMOTE",
    ),
}


def ruled(frame):
    """With a label that follows from the columns, so that equal rows agree."""
    return frame.assign(y=(frame.iloc[:, 0] + frame.iloc[:, 1]) % 2)


def one_hot(random):
    frame = ruled(counts(random, sizes=(4, 5, 3, 6, 4)))
    return pd.get_dummies(frame, columns=list(frame)[:-1], dtype=int)


def sparse(random):
    """Many rows are blank, or nearly so."""
    frame = pd.DataFrame(random.random((2000, 40)) < 0.5 * random.random((2000, 1)) ** 4)
    return frame.astype(int).add_prefix("w").assign(y=frame[0].astype(int))


def by_age(random):
    """An ordinary column settles the label, by two thresholds."""
    frame = measured(random).assign(age=random.integers(18, 40, 2000))
    return frame.assign(y=frame["age"].between(25, 32).astype(int))


def sorted_by_district(random):
    """The district is no column. It settles two of them, and tells a little of the label."""
    district, own = np.sort(random.integers(30, size=2000)), random.normal(size=(30, 3))
    frame = measured(random).assign(size=own[district, 0], height=own[district, 1])
    return frame.assign(y=(frame["m0"] + 0.3 * own[district, 2] > 0).astype(int))


def sorted_by_size(random):
    """Within each class and sex, as a field study lists animals. All columns follow the size."""
    size, (sex, y) = random.normal(size=(240, 1)), random.integers(2, size=(2, 240))
    frame = pd.DataFrame(size + 0.1 * random.normal(size=(240, 5))).add_prefix("m")
    frame["m4"] += 0.4 * y
    return frame.assign(sex=sex, y=y).sort_values(["y", "sex", "m0"])


def correlated(random):
    size = random.normal(size=(2000, 1))
    frame = pd.DataFrame((10 * size + 2 * random.normal(size=(2000, 6))).round()).add_prefix("m")
    return frame.assign(y=(size[:, 0] > 0).astype(int))


def checkerboard(random):
    frame = pd.DataFrame(random.random((3000, 3))).add_prefix("m")
    return frame.assign(y=(4 * frame).astype(int).sum(axis=1) % 2)


def many_classes(random):
    y = random.integers(100, size=2000)
    centres = random.normal(size=(100, 6))
    return (
        pd.DataFrame(centres[y] + 0.1 * random.normal(size=(2000, 6))).add_prefix("m").assign(y=y)
    )


def fully_sorted(random):
    """By every column, whose codes are in no order, as those of texts are."""
    frame = ruled(counts(random, sizes=(4, 5, 3, 6))).sort_values(["n2", "n0", "n3", "n1"])
    frame.iloc[:, :4] = np.array([3, 0, 5, 1, 4, 2])[frame.iloc[:, :4]]
    return frame


def by_formula(random, *formulas):
    """Every column follows from one amount, so the rows lie on a few lines or on a curve."""
    amount = 10 * random.random(600)
    frame = pd.DataFrame(np.stack([amount, *(each(amount) for each in formulas)], 1))
    return frame.add_prefix("m").assign(y=random.integers(2, size=600))


INDEPENDENT = {
    "one line": lambda r: by_formula(r, lambda t: 1.8 * t + 32, lambda t: t + 273.15),
    "brackets": lambda r: by_formula(r, lambda t: (t - 3).clip(0), lambda t: t + (t - 7).clip(0)),
    "a curve": lambda r: by_formula(r, np.square, np.sin, np.log),
    "prices": lambda r: by_formula(r, lambda t: t * r.choice(r.random(10), len(t))),
    "a plane": lambda r: measured(r, 600, 2),
    "sorted by class": lambda r: measured(r).sort_values("y"),
    "sorted by a column": lambda r: correlated(r).sort_values("m3", ascending=False),
    "sorted by every column": fully_sorted,
    "numbered": lambda r: numbered(measured(r)),
    "numbered and coarse": lambda r: numbered(ruled(counts(r, sizes=(4, 5, 3, 6)))),
    "integers": counts,
    "coarse": lambda r: ruled(counts(r, sizes=(9, 9, 9))),
    "bits": lambda r: ruled(counts(r, sizes=(2,) * 11)),
    "one-hot": one_hot,
    "sparse": sparse,
    "sixty classes": lambda r: measured(r, 6000, 30).assign(y=r.integers(60, size=6000)),
    "by age": by_age,
    "sorted by district": sorted_by_district,
    "sorted by size": sorted_by_size,
    "rounded": lambda r: with_rare_class(r, 8).assign(y=r.integers(2, size=800)).round(1),
    "correlated": correlated,
    "checkerboard": checkerboard,
    "many classes": lambda r: many_classes(r).sort_values("y"),
}
