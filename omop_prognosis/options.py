"""Typed settings, and the TOML that they are written in."""

import inspect
import textwrap
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from omop_prognosis.errors import UserError


class Options(BaseModel):
    """The base of every plugin and settings file: a frozen pydantic model whose fields are its options.

    A misspelt key is an error that lists the right ones. A string below a field is that option's meaning, which
    `help()` and `omop-prognosis plugins NAME` show.

    Examples:
        >>> class Adults(Options):
        ...     least_age: int = 18
        >>> Adults.parse({"least_age": 21}, "the study").least_age
        21
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )
    as_in_format_1: ClassVar[Mapping[str, Any]] = {}
    """For the options that a cohort or outcome has gained since study format 1, the values that keep what it did."""
    as_in_format_2: ClassVar[Mapping[str, Any]] = {}
    """The same for a model, a tokenizer or a feature set, since study format 2."""
    as_in_format_3: ClassVar[Mapping[str, Any]] = {}
    """And since study format 3."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Put the options into the docstring, since `help()` cannot see the strings below fields."""
        lines = [inspect.cleandoc(cls.__doc__ or ""), *(["", "Options:"] if cls.model_fields else [])]
        for name, option in cls.model_fields.items():
            default = " (required)" if option.is_required() else f" = {option.get_default()!r}"
            meaning = textwrap.fill(option.description or "", 110, initial_indent=" " * 8, subsequent_indent=" " * 8)
            lines += filter(None, [f"    {name}{default}", meaning])
        cls.__doc__ = "\n".join(lines).strip()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and (unknown := sorted(set(given) - set(cls.model_fields))):
            raise ValueError(f"unknown key '{unknown[0]}'; the keys are: {', '.join(cls.model_fields) or 'none'}")
        return given

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """Build the options from a table of settings.

        Args:
            given: The settings, by key.
            where: What to call them in an error, such as "the study".

        Returns:
            The options, or else it raises a `UserError` that names each wrong key.
        """
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise UserError(f"In {where}: " + "; ".join(map(_describe, error.errors())) + ".") from None

    @staticmethod
    def read_file(path: str | Path) -> str:
        """The text of a file whose `path` an option names, or a `UserError` that says why it cannot be read."""
        return read_text(Path(path))

    def resolved(self) -> dict[str, Any]:
        """The options with every default filled in, as a stored study holds them."""
        return self.model_dump(mode="json", exclude_none=True)


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], Mapping):
        message += f" (got {problem['input']!r})"
    return f"{key}: {message}" if key else message


def read_text(path: Path) -> str:
    """The text of a user's settings file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_toml(path: Path) -> dict[str, Any]:
    """The keys of a user's TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def require_format(found: Any, supported: int, what: object) -> None:
    """Refuse something that was stored by a later release."""
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format {found}, and this release reads formats up to {supported}. "
            "Install a newer release of omop-prognosis."
        )


def read_settings(path: Path) -> dict[str, Any]:
    """A study or site file, with every `atlas` or `file` path made relative to it, not to the working directory."""

    def anchored(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return {
            key: str(path.parent / value) if key in ("atlas", "file") and isinstance(value, str) else anchored(value)
            for key, value in settings.items()
        }

    return anchored(read_toml(path))
