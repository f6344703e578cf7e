"""What every group of settings has in common."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_serializer, field_validator

from hvd_rl.arguments import as_typed_json, from_typed_json

MAX_COUNT = 10**15
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
_ARGUMENT_FIELDS = ("kwargs", "loss_kwargs", "network_kwargs", "env_kwargs", "wrappers")


class Section(BaseModel):
    """A group of settings. It refuses unknown keys and non-finite numbers.

    The docstring under a key is its line in the reference.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields.get(info.field_name or "")
        if field and isinstance(value, bool) and "bool" not in str(field.annotation):
            raise ValueError(f"{str(value).lower()} is not a value for this key")
        return value

    @field_validator(*_ARGUMENT_FIELDS, mode="wrap", check_fields=False)
    @classmethod
    def _keep_tuples_and_paths(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        """Checks arguments for the user's code in the form in which a run stores them."""
        return from_typed_json(validate(as_typed_json(value)))

    @field_serializer(*_ARGUMENT_FIELDS, check_fields=False)
    def _dump_tuples_and_paths(self, value: Any) -> Any:
        """Dumps arguments by their own types, since their annotation knows only JSON's."""
        return value
