"""Walks the mappings of a config file together with the sections of the schema that they belong to."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.config.section import Section


def dotted(prefix: str, name: object) -> str:
    return f"{prefix}.{name}" if prefix else str(name)


def section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def written_sections(
    section: type[Section], written: Any, prefix: str = ""
) -> Iterator[tuple[str, type[Section], Mapping[str, Any]]]:
    """Yields each mapping in the file, with its dotted key and the section that it is meant to be."""
    if isinstance(written, list):
        for index, item in enumerate(written):
            yield from written_sections(section, item, dotted(prefix, index))
    elif isinstance(written, Mapping):
        yield prefix, section, written
        for name, field in section.model_fields.items():
            if not (inner := section_in(field.annotation)):
                continue
            value: Any = written.get(name)
            key = dotted(prefix, name)
            is_by_name = typing.get_origin(field.annotation) is dict and isinstance(value, Mapping)
            for place, item in ((dotted(key, each), value[each]) for each in value) if is_by_name else [(key, value)]:
                yield from written_sections(inner, item, place)
