"""The user's tools: their schemas, and running a model's calls. Whatever goes wrong in a call becomes its result."""

import copy
import inspect
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers.utils import get_json_schema

from llmfoundry.config.schema.sampling import SamplingKeys
from llmfoundry.config.user_code import UserCode, defined_at, describe_error
from llmfoundry.data.chat.calls import Call
from llmfoundry.utils.exceptions import ConfigError
from llmfoundry.utils.terminal import log
from llmfoundry.utils.threads import outcome_within

_EXAMPLE = '''
def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first number.
        b: The second number.
    """'''
# No token has more characters, so a result that is far too long need not be tokenized to find that out.
_LONGEST_TOKEN = 256
_TYPE_CHECKS = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
# An evaluation may run while the next batch is sampled ahead, and `tool_concurrency` is for both together.
_one_batch_at_a_time = threading.Lock()


class Result(NamedTuple):
    text: str
    has_failed: bool = False

    @classmethod
    def error(cls, reason: str) -> "Result":
        """Returns a failure in TRL's form, which rewards may look for."""
        return cls(str({"error": reason}), has_failed=True)


TOO_LONG = Result.error("The result is too long.")


class Tool:
    def __init__(self, code: UserCode) -> None:
        self.code, self.function = code, code.load_function()
        self._signature = inspect.signature(self.function)
        where = f"{code.name}{defined_at(self.function)}"
        parameters = self._signature.parameters.values()
        if unnamed := [each for each in parameters if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]:
            raise ConfigError(code.key, f"a call names each argument, and {where} takes {unnamed[0].name} otherwise.")
        if not inspect.isroutine(inspect.unwrap(self.function)) or inspect.isgeneratorfunction(self.function):
            raise ConfigError(code.key, f"{where} must be a function that returns its result, as in:{_EXAMPLE}")
        try:
            self.schema: dict[str, Any] = get_json_schema(self.function)
            hints = get_type_hints(self.function)
        except Exception as error:
            # Type hints are code, and can fail in any way.
            reason = f"{where} has no schema. {str(error).splitlines()[0].rstrip('.!')}."
            raise ConfigError(code.key, f"{reason} It needs type hints and a docstring, as in:{_EXAMPLE}") from None
        self.name: str = self.schema["function"]["name"]
        self._types = {each.name: TypeAdapter(hints[each.name], config=_TYPE_CHECKS) for each in parameters}

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """Returns a call's arguments in the types that the function declares, or raises `TypeError`."""
        self._signature.bind(**given)
        checked = {}
        # A tool may change its arguments, and the rewards are to see the call as it was made.
        for name, value in copy.deepcopy(given).items():
            try:
                converted = self._types[name].validate_python(value)
            except ValidationError as error:
                raise TypeError(f"{name}: {error.errors()[0]['msg']}") from None
            # A whole number is a float already, and keeps its digits.
            checked[name] = value if type(value) is int and type(converted) is float else converted
        return checked


class Toolbox:
    def __init__(self, settings: SamplingKeys) -> None:
        self._timeout, self._concurrency = settings.tool_timeout, settings.tool_concurrency
        self._most_characters = _LONGEST_TOKEN * settings.max_completion_length
        self._tools: dict[str, Tool] = {}
        self._has_warned_of: set[str] = set()
        for tool in map(Tool, settings.tools):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(tool.code.key, f"another tool is named {tool.name}. Rename or remove one.")

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self._tools.values()]

    def run(self, calls: Sequence[Call]) -> list[Result]:
        """Runs the calls side by side, and returns their results in their order. Each has its own time limit."""
        with _one_batch_at_a_time, ThreadPoolExecutor(self._concurrency, "tools") as pool:
            results = pool.map(self._result_of, calls)
            return [each if len(each.text) <= self._most_characters else TOO_LONG for each in results]

    def _result_of(self, call: Call) -> Result:
        if not (tool := self._tools.get(call["name"])):
            return Result.error(f"There is no tool {call['name']!r}. There are: {', '.join(self._tools)}.")
        try:
            arguments = tool.arguments(call["arguments"])
        except TypeError as error:
            return Result.error(f"Wrong arguments: {error}.")
        if not (outcome := outcome_within(lambda: tool.function(**arguments), self._timeout)):
            self._warn_once(tool, f"gave no result within objective.tool_timeout, {self._timeout:g} s.")
            return Result.error(f"Timed out after {self._timeout:g} seconds.")
        try:
            return Result(str(outcome.result()))
        except BaseException as failure:
            self._warn_once(tool, f"raised {describe_error(failure)}")
            return Result.error(f"{type(failure).__name__}: {failure}")

    def _warn_once(self, tool: Tool, what: str) -> None:
        """The fault may be the tool's and not the model's, and the user would not see it otherwise."""
        if tool.name not in self._has_warned_of:
            self._has_warned_of.add(tool.name)
            log.warning(f"The tool {tool.name} {what}\nThe model gets such an error as the call's result.")
