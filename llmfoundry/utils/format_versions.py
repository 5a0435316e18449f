"""Everything that is stored carries the version of its format, which is checked before anything else is read."""

from llmfoundry.utils.exceptions import UserError


def check_format_version(found: int, newest_known: int, error_type: type[UserError], file: object = None) -> None:
    """Raises `error_type` for something that a newer release wrote in a format that this one does not know."""
    if found > newest_known:
        message = (
            f"It has format version {found}, which needs a newer llmfoundry. "
            f"This one reads versions up to {newest_known}."
        )
        raise error_type(message).at(None if file is None else str(file))
