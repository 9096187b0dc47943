"""What every table of a config has in common."""

import operator
import os
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    field_validator,
    model_validator,
)

from umbel.errors import brief

# How `config.toml` records an object that was passed in Python.
OBJECT_PREFIX = "<python: "
RECORDED_NONE = f"{OBJECT_PREFIX}None>"  # TOML has no null


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}. Write a number.")
    return value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_list(value: Any) -> list[Any]:
    """For an argument that takes one value, a list of them, or `None`."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _restored(value: Any) -> Any:
    """`value` as it was before `config.toml` recorded it. An object cannot be brought back."""
    if isinstance(value, str) and value.startswith(OBJECT_PREFIX):
        if value == RECORDED_NONE:
            return None
        raise ValueError(
            f"the run was given an object in Python, recorded as {value}. "
            "Override this key with a path or a name that umbel can load."
        )
    return value


def each_restored(value: Any) -> Any:
    """At any depth. A container with nothing to restore stays the user's own object."""
    if isinstance(value, dict):
        new = {name: each_restored(item) for name, item in value.items()}
        return value if all(new[name] is item for name, item in value.items()) else new
    if isinstance(value, list):
        items = [each_restored(item) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    return _restored(value)


Keywords = Annotated[dict[str, Any], AfterValidator(each_restored)]


def _name_or_function(value: Any) -> Any:
    if value is None or isinstance(value, str) or callable(value):
        return value
    raise ValueError(f"expected a function, found {brief(value)}. Write file.py:name.")


Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]
Strings = Annotated[list[str], BeforeValidator(listed)]
NameOrFunction = Annotated[Any, AfterValidator(_name_or_function)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    # The key that a bare value stands for: `model = "x"` is `model.path = "x"`.
    shorthand: ClassVar[str | None] = None
    # Two keys that say the same thing in different units.
    either: ClassVar[tuple[str, ...]] = ()

    # Keys that may hold a table, or a list of them, among other things.
    nested: ClassVar[dict[str, type["Table"]]] = {}

    def resolve(self, **values: Any) -> Self:
        """For validators: fill in defaults that depend on other keys."""
        vars(self).update(values)
        return self

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if value is None:  # a YAML heading with nothing under it
            return {}
        if cls.shorthand and not isinstance(value, dict | cls):
            return {cls.shorthand: value}
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _plain_value(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else _restored(value)

    @model_validator(mode="after")
    def _only_one(self) -> Self:
        if self.either and all(getattr(self, key) is not None for key in self.either):
            raise ValueError("both {} and {} are set. Keep one.".format(*self.either))
        return self
