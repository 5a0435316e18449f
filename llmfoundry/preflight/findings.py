"""Collects problems, so that one run reports them all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from llmfoundry.utils.exceptions import BaseContextualError, UserError, raise_together

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Findings:
    errors: list[BaseContextualError] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def attempt(self, check: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """The result of `check`, or None with its error noted."""
        try:
            return check(*args, **kwargs)
        except UserError as error:
            self.errors.append(error)
            return None

    def raise_errors(self) -> None:
        raise_together(self.errors)
