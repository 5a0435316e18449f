"""Collects problems, so that one run reports them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from llmfoundry.utils import exceptions
from llmfoundry.utils.exceptions import BaseContextualError, UserError, describe_place, raise_together

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Notice:
    """A warning about a run that can continue, but may not be what the user meant."""

    type: str
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = describe_place(self.file, self.line)
        return self.message if not place or place in self.message else f"{place}: {self.message}"


@dataclass
class Findings:
    errors: list[BaseContextualError] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def attempt(self, check: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | None:
        """Returns the result of `check`. If that raises a `UserError`, notes the error and returns None."""
        try:
            return check(*args, **kwargs)
        except UserError as error:
            self.errors.append(error)
            return None

    @contextmanager
    def located(self, key: str) -> Iterator[None]:
        """Mark the errors found in this block with the loader that `key` belongs to."""
        known = len(self.errors)
        yield
        is_training = key.startswith("train")
        for error in self.errors[known:]:
            for problem in (error, *error.others):
                problem.location = (
                    exceptions.TrainDataLoaderLocation if is_training else exceptions.EvalDataLoaderLocation
                )

    def raise_errors(self) -> None:
        raise_together(self.errors)
