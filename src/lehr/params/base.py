"""The base class of all settings, and the kinds of value that they share."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from lehr.errors import nearest

_NUMBER = r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)"
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SIZE_UNITS |= {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZE_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_MAX_NUMBER = 10**24  # Without a limit, 1e999999 would take long to turn into an integer.


class KeyProblem(ValueError):
    """A problem with one key of a block, raised by a check that sees the whole block."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Settings(BaseModel):
    """A block of params.yaml."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_by_name=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if values is None:  # `small:` with nothing after it.
            return {}
        if not isinstance(values, dict):  # pydantic reports it.
            return values
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key, value in values.items():
            if key not in keys and key not in cls.model_fields:
                raise KeyProblem(str(key), f"unknown setting. {nearest(key, keys)}")
            # pydantic would take `true` for the number 1.
            field = cls.model_fields.get(key)
            if isinstance(value, bool) and field and "bool" not in str(field.annotation):
                raise KeyProblem(key, f"is not a switch, so it cannot be {str(value).lower()}.")
        return values

    def chosen(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"runtime"})

    def full(self) -> dict[str, Any]:
        """Return every setting but `runtime`, as params.yaml spells it. A stage's spec holds these."""
        return self.model_dump(mode="json", by_alias=True, exclude={"runtime"})


def _with_unit(value: Any, units: dict[str, int], example: str) -> int:
    """Read a number and its unit as a whole number. `example` tells the user what was expected."""
    text = str(value).strip().lower().replace("_", "")
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", text)
    if match:
        number = Decimal(match[1])  # As a float, 1.1k would not be whole.
        unit = match[2]
        if unit in units and number < _MAX_NUMBER:
            amount = number * units[unit]
            may_round = unit.endswith("ib")  # 0.1GiB is no whole number of bytes, and is a fair thing to write.
            if amount == int(amount) or may_round:
                return int(amount)
    raise ValueError(f"{value!r} is not {example}.")


def parse_count(value: Any) -> int:
    """Read a count, such as 1000000, 1e6, 1_000_000 or 1M."""
    return _with_unit(value, _COUNT_UNITS, "a whole count such as 4096, 1e6, 250k or 1.5B")


def parse_size(value: Any) -> int:
    """Read a number of bytes, such as 2000000, 2MB or 2GiB."""
    return _with_unit(value, _SIZE_UNITS, "a size such as 500MB or 2GiB")


def _budget(value: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(rf"{_NUMBER}x", value.strip().lower()):
        return value.strip().lower()
    return _with_unit(value, _COUNT_UNITS, "a token count such as 1e6 or 250k, or tokens a parameter such as 20x")


def _span(value: Any) -> int | float:
    is_share = isinstance(value, float) and 0 < value <= 1
    return value if is_share else parse_count(value)


def length_of(span: int | float, whole: int) -> float:
    """Return how long a `Span` is. A float, up to 1.0, is a share of the whole, and an int is a count."""
    return span * whole if isinstance(span, float) else span


def _name(value: str) -> str:
    # DVC drops keys that are numbers, and reads a dot as a step into a mapping.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", value):
        fixed = re.sub(r"[^A-Za-z0-9_-]", "_", value)[:99]
        if not fixed[:1].isalpha():
            fixed = f"n{fixed}"
        raise ValueError(f"a name starts with a letter and holds only letters, digits, - and _. Try '{fixed}'.")
    return value


# An editor that checks params.yaml against the schema must accept `250k` too.
_WRITTEN = WithJsonSchema({"type": ["number", "string"]})
Count = Annotated[int, Field(gt=0), BeforeValidator(parse_count), _WRITTEN]
Size = Annotated[int, Field(gt=0), BeforeValidator(parse_size), _WRITTEN]
Budget = Annotated[int | str, BeforeValidator(_budget), _WRITTEN]
"""A number of tokens, or a multiple of the model's parameters, such as `20x`."""
Span = Annotated[int | float, BeforeValidator(_span), _WRITTEN]
"""A count, or below 1 a share of the whole."""
Name = Annotated[str, AfterValidator(_name), BeforeValidator(str)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def merged(base: dict[str, Any], over: dict[str, Any], replace: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return `over` on top of `base`. Blocks merge key by key, except those named in `replace`."""
    result = dict(base)
    for key, value in over.items():
        both_are_blocks = isinstance(value, dict) and isinstance(base.get(key), dict)
        if both_are_blocks and key not in replace:
            result[key] = merged(base[key], value)
        else:
            result[key] = value
    return result
