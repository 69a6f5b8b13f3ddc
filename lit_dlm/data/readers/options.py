"""What a user can say about a source that its files do not."""

from collections.abc import Mapping
from dataclasses import dataclass

from lit_dlm.data.chat.schemas import KNOWN_FIELDS, check_mapping
from lit_dlm.data.chat.values import field_name
from lit_dlm.errors import UserError


@dataclass(frozen=True)
class ReadOptions:
    fields: Mapping[str, str] | None = None  # the file's name for each of ours
    encoding: str | None = None
    text_field: str | None = None

    def __post_init__(self) -> None:
        if self.fields is not None:
            check_mapping(self.fields)
        if self.fields and self.text_field is not None:
            raise UserError("a source has both `fields` and `text_field`; give one of them")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise UserError(f"data.encoding must be a name such as cp1252, not {self.encoding!r}") from None

    @property
    def header_names(self) -> set[str]:
        given = [*(self.fields or {}).values(), self.text_field]
        return {field_name(name) for name in given if name} or set(KNOWN_FIELDS)
