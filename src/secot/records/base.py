"""A record is a typed, frozen value that is stored as JSON."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer, model_validator

from secot.errors import UserError
from secot.files import Row, read_json, write_json
from secot.records.migrations import FORMAT_VERSION, migrated

Number = int | float
"""A whole number stays whole in the file."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True)

    spread: ClassVar[tuple[str, ...]] = ()
    """Fields that are records themselves, and whose keys stand at the top level of the file."""

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, values: Any) -> Any:
        if cls.spread and isinstance(values, dict):
            return dict.fromkeys(cls.spread, values) | values
        return values

    @model_serializer(mode="wrap")
    def _spread_out(self, dump: Any) -> Row:
        values = dump(self)
        parts = [values.pop(name) for name in self.spread]
        return {key: value for part in (*parts, values) for key, value in part.items()}

    @classmethod
    def of(cls, values: Any, where: object = "a record") -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(str(part) for part in first["loc"] if part not in cls.spread)
            raise UserError(f"{where} is damaged: {key}: {first['msg']}") from None

    def dump(self) -> Row:
        return self.model_dump()

    def but(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        return type(self)(**dict(self) | changes)


class StoredRecord(Record):
    """A record with a file of its own, which says what format version it has."""

    file_name: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.file_name
        return cls.of(migrated(cls.__name__, read_versioned(path)), path)

    def dump(self) -> Row:
        return {"format_version": FORMAT_VERSION, **self.model_dump()}

    def write(self, folder: Path) -> None:
        write_json(folder / self.file_name, self.dump())


def read_versioned(path: Path) -> Row:
    values = read_json(path)
    if not isinstance(values, dict) or not isinstance(values.get("format_version"), int):
        raise UserError(f"{path} was not written by secot")
    if values["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {values['format_version']}; upgrade secot")
    return values
