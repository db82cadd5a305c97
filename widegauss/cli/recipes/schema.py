"""The keys of a recipe. One that is left out takes the default of the function that it goes to."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PlainValidator, ValidationError, model_validator

from widegauss._utils import checks
from widegauss.activations import ACTIVATIONS
from widegauss.certificates.certify import METHODS, check_confidence
from widegauss.data.readers.sources import DATA_SETS
from widegauss.tables.cells import DECIMAL_MARKS
from widegauss.tables.dates import DATE_ORDERS
from widegauss.tables.doubts import ALLOWABLE
from widegauss.training.objectives import OBJECTIVES
from widegauss.training.risks import RISKS
from widegauss.training.step import COVARIANCES, PRECISIONS

_KEY = "{key}"  # in a message, stands for the key's full name
_WANTED = {
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list that is not empty",
    "too_short": "a list that is not empty",
    "dict_type": "a table",
    "model_type": "a table",
}


def _by(check: Callable[..., Any], **limits: Any) -> PlainValidator:
    """Validates with one of the API's own checks, so that both give the same message."""

    def validate(value: Any) -> Any:
        try:
            return check(_KEY, value, **limits)
        except TypeError as error:  # pydantic reports ValueError only
            raise ValueError(error) from None

    return PlainValidator(validate)


def _one_or_list(check: Callable[[str, Any], Any]) -> PlainValidator:
    def each(name: str, value: Any) -> Any:
        if isinstance(value, list) and value:
            return [check(f"{name}[{i}]", item) for i, item in enumerate(value)]
        return check(name, value)

    return _by(each)


def _class_weight(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        items = value.items()
        return {key: checks.positive(f"{name}.{key}", w, or_zero=True) for key, w in items}
    if isinstance(value, list):
        return [checks.positive(f"{name}[{i}]", w, or_zero=True) for i, w in enumerate(value)]
    return checks.choice(name, value, ["balanced"])


Count = Annotated[int, _by(checks.integer, least=0)]
Whole = Annotated[int, _by(checks.integer)]
Seed = Annotated[int, _by(checks.integer, least=0, most=2**64 - 1)]
Epochs = Annotated[int, _by(checks.size, kind="epochs", least=0)]
Positive = Annotated[float, _by(checks.positive)]
Probability = Annotated[float, _by(checks.probability)]
NotEmpty = Field(min_length=1)


class Section(BaseModel, strict=True):
    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        keys = cls.model_fields
        for key in table if isinstance(table, dict) else ():
            if key not in keys:
                hint = checks.nearest(key, keys) or f" The keys here are {', '.join(keys)}."
                raise ValueError(f"there is no key {_KEY}.{key}.{hint}")
        return table


class DataKeys(Section):
    name: Annotated[str, _by(checks.choice, options=(*DATA_SETS, "table"))] = "custom"
    positive: Annotated[list[Count], NotEmpty] | None = None
    target: str | None = None
    classes: Annotated[list[Any], NotEmpty] | None = None
    text: list[str] | None = None
    drop: list[str] | None = None
    group: str | None = None
    decimal: Annotated[str, _by(checks.choice, options=DECIMAL_MARKS)] | None = None
    dates: Annotated[str, _by(checks.choice, options=DATE_ORDERS)] | None = None
    allow: list[Annotated[str, _by(checks.choice, options=ALLOWABLE)]] | None = None


class ModelKeys(Section):
    width: Annotated[Any, _one_or_list(partial(checks.size, kind="width"))] = None
    classes: Annotated[int, _by(checks.size, kind="classes", least=2)] | None = None
    activation: Annotated[str, _by(checks.choice, options=ACTIVATIONS)] | None = None
    slope: Annotated[float, _by(checks.real)] | None = None
    seed: Seed | None = None
    bias: bool | None = None
    learn_std: bool | None = None
    prior_std: Annotated[Any, _one_or_list(checks.positive)] = None
    prior_mean_scale: Annotated[Any, _one_or_list(partial(checks.positive, or_zero=True))] = None
    layers: Annotated[list[dict[str, Any]], NotEmpty] | None = None

    @model_validator(mode="after")
    def _wide_or_deep(self) -> Self:
        if (self.width is None) == (self.layers is None):
            raise ValueError("model needs either a width or layers")
        if self.slope is not None and self.activation != "leaky_relu":
            raise ValueError('model.slope needs activation = "leaky_relu"')
        if self.layers is None:
            return self
        if extra := sorted(self.model_fields_set - {"layers", "seed", "learn_std", "prior_std"}):
            raise ValueError(f"model.{extra[0]} does not apply to a model given by its layers")
        if isinstance(self.prior_std, list):
            if not math.isclose(min(self.prior_std), max(self.prior_std)):
                raise ValueError(
                    "model.prior_std must be one number for a model given by its layers"
                )
            self.prior_std = self.prior_std[0]
        return self


class FitKeys(Section):
    epochs: Epochs | None = None
    lr: Positive | None = None
    output_lr_factor: Positive | None = None
    batch_size: Whole | None = None
    warmup_epochs: Epochs | None = None
    points: Whole | None = None
    seed: Seed | None = None
    jitter: Positive | None = None
    objective: Annotated[str, _by(checks.choice, options=OBJECTIVES)] | None = None
    risk: Annotated[str, _by(checks.choice, options=RISKS)] | None = None
    covariance: Annotated[str, _by(checks.choice, options=COVARIANCES)] = "auto"
    class_weight: Annotated[Any, _by(_class_weight)] = None
    precision: Annotated[str, _by(checks.choice, options=PRECISIONS)] = "float32"


class PriorKeys(FitKeys):
    share: Probability | None = None
    standardize: bool | None = None


class CertifyKeys(Section):
    method: Annotated[str, _by(checks.choice, options=METHODS)] = "monte_carlo"
    delta: Probability = 0.025
    delta_mc: Probability = 0.01
    mc_error: Probability | None = None
    passes: Annotated[int, _by(checks.size, kind="passes")] | None = None
    single: bool = False
    by_class: bool = False
    candidates: Annotated[int, _by(checks.size, kind="candidates")] | None = None

    @model_validator(mode="after")
    def _leaves_confidence(self) -> Self:
        check_confidence(self.delta, self.delta_mc, self.method)
        return self


class RecipeKeys(Section):
    format_version: Whole = 1
    prior_bits: Annotated[int, _by(checks.integer, least=0, most=4096)]
    data: DataKeys = DataKeys()
    features: Annotated[list[dict[str, Any]], NotEmpty] | None = None
    model: ModelKeys
    learned_prior: PriorKeys | None = None
    fit: FitKeys = FitKeys()
    certify: CertifyKeys = CertifyKeys()

    @model_validator(mode="after")
    def _table_or_arrays(self) -> Self:
        given = {
            f"{section}.{key}"
            for section in ("data", "model", "learned_prior", "fit")
            if (keys := getattr(self, section)) is not None
            for key in keys.model_fields_set
        }
        if self.data.name != "table":
            if extra := sorted(given & _FOR_TABLES):
                raise ValueError(f'{extra[0]} needs data.name = "table"')
            return self
        if extra := sorted((given | self.model_fields_set) & _NOT_FOR_TABLES):
            raise ValueError(f"{extra[0]} does not apply to a table")
        return self


_FOR_TABLES = {
    "data.target",
    "data.classes",
    "data.text",
    "data.drop",
    "data.group",
    "data.decimal",
    "data.dates",
    "data.allow",
}
_NOT_FOR_TABLES = {
    "features",
    "data.positive",
    "model.layers",
    "model.classes",
    "model.bias",
    "model.prior_mean_scale",
    "fit.jitter",
    "fit.precision",
    *(
        f"learned_prior.{key}"
        for key in PriorKeys.model_fields
        if key not in ("share", "epochs", "lr", "batch_size", "seed", "class_weight")
    ),
}


def checked_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """The keys that `raw` sets, as plain tables. A ValueError names the first mistake."""
    try:
        return RecipeKeys.model_validate(raw).model_dump(exclude_unset=True)
    except ValidationError as errors:
        error = errors.errors()[0]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    key = key.removeprefix(".")
    if error["type"] == "missing":
        raise ValueError(f"{key} is missing")
    if error["type"] == "value_error":
        placeholder = _KEY if key else f"{_KEY}."
        raise ValueError(str(error["ctx"]["error"]).replace(placeholder, key, 1))
    wanted = _WANTED.get(error["type"], error["msg"])
    raise ValueError(f"{key} is {error['input']!r}, but must be {wanted}")
