"""Reads the tool calls in a reply. Their form is learned from made-up calls that the chat template has written.

A template writes a lead, then the calls with something between them, and a tail. Each call is one of these:

    {"name": "add", "arguments": {"a": 1}}                  a JSON object (Qwen, Llama 3)
    add[ARGS]{"a": 1}                                       a name, and the arguments in JSON (Mistral, gpt-oss)
    add><parameter=a>1</parameter>     or     add(a=1)      a name, and each key with its value (GLM, Gemma 4, Olmo)

White space between the parts does not matter. Anything else that is amiss leaves the reply without calls.
"""

import ast
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

Call = dict[str, Any]
"""A `name` and its `arguments`."""

Tools = Sequence[Mapping[str, Any]] | None
Write = Callable[[list[Call], str], str]
"""Returns what the template writes for a reply with these calls and this text, or nothing if it refuses."""

PROBE_TEXT = "probetext"
_NAME, _KEYS = "probe_function", ("probe_a", "probe_b")
_TEXTS, _NUMBERS = (dict(zip(_KEYS, values, strict=True)) for values in (("probe_x", "probe_y"), (7001, 7002)))
_A_NAME, _A_KEY = r"[\w.-]+", r"[^\s<>\"'=:,(){}][^\n<>\"'=:,(){}]*?"
# The words and marks of a text. A tag such as `<function=add>` holds a name, and so is not one unit.
UNITS = re.compile(r"<[^<>\s=]*>|\[/?[A-Z_]+]|\w+|.", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError


class CallForm:
    def __init__(self, write: Write) -> None:
        """Raises `ValueError` if the template writes no calls, or writes them in none of the known forms."""
        written = write(_probe(_NUMBERS), "")
        self._syntax = _JsonObject.of(written) or _JsonArguments.of(written) or _KeysAndValues(write)
        lead, tail = self._around(written)
        if PROBE_TEXT in (with_text := write(_probe(_NUMBERS), PROBE_TEXT)):
            other_lead, other_tail = self._around(with_text)
            lead, tail = (
                _common_end(lead, other_lead),
                "".join(os.path.commonprefix([*map(UNITS.findall, (tail, other_tail))])),
            )
        tails, betweens = [tail], []
        if isinstance(self._syntax, _KeysAndValues):
            tails.append(write(_probe({}), "").rpartition(_NAME)[2])
        for arguments in (_NUMBERS, {})[: len(tails)]:
            with suppress(ValueError):
                twice = write([*_probe(arguments), {"name": "probe_second", "arguments": _NUMBERS}], "")
                first = self._syntax.span(twice, _NAME, bool(arguments))
                betweens.append(twice[first[1] : self._syntax.span(twice, "probe_second")[0]])
        self._has_lead = bool(lead.strip())
        self._lead = re.compile(_loosely(lead) if self._has_lead else r"(?=\{)")
        more = "|".join(map(_loosely, betweens)) or "(?!)"
        self._end = re.compile(rf"(?P<more>{more})(?=[\w{{])|{'|'.join(map(_loosely, tails))}")

    def read(self, reply: str, tools: Tools) -> tuple[str, list[Call]]:
        """Returns the reply without its calls, and the calls."""
        rest, calls, place, kept_from = "", list[Call](), 0, 0
        while lead := self._lead.search(reply, place):
            try:
                found, place = self._calls_at(reply, lead.end(), tools)
            except _UNREADABLE:
                if self._has_lead:
                    return reply, []
                place = lead.end() + 1
                continue
            rest, calls, kept_from = rest + reply[kept_from : lead.start()], calls + found, place
        return rest + reply[kept_from:], calls

    def _calls_at(self, reply: str, place: int, tools: Tools) -> tuple[list[Call], int]:
        calls = []
        while True:
            call, place = self._syntax.read(reply, place, self._end, tools)
            end = _matched(self._end, reply, place)
            calls.append(call)
            place = end.end()
            if end["more"] is None:
                return calls, place

    def _around(self, written: str) -> tuple[str, str]:
        start, stop = self._syntax.span(written, _NAME)
        return written[:start], written[stop:]


def write_as_hermes(calls: list[Call], text: str) -> str:
    """The form that data sets spell out in their replies, for templates that know no tools."""
    return text + "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


class _JsonObject:
    def __init__(self, name_key: str, arguments_key: str) -> None:
        self._name_key, self._arguments_key = name_key, arguments_key

    @classmethod
    def of(cls, written: str) -> "_JsonObject | None":
        with suppress(ValueError, StopIteration):
            call = _json_with(written, _NAME)[0]
            return cls(*[next(key for key in call if _decoded(call[key]) == value) for value in (_NAME, _NUMBERS)])
        return None

    def span(self, written: str, name: str, has_arguments: bool = True) -> tuple[int, int]:
        """Returns where the made-up call of this name starts and stops."""
        return _json_with(written, name)[1:]

    def read(self, reply: str, place: int, end: re.Pattern[str], tools: Tools) -> tuple[Call, int]:
        """Returns the call that starts at `place`, and where it stops. `end` matches what may follow it."""
        call, place = _JSON.raw_decode(reply, place)
        call = call if isinstance(call, dict) else {}
        return as_call(call.get(self._name_key), _decoded(call.get(self._arguments_key))), place


class _JsonArguments:
    def __init__(self, after_name: str) -> None:
        # gpt-oss writes its header in another order than its template does. Only the last tag is always there.
        last = UNITS.findall(after_name)[-1:]
        other = rf"|[^{{]*?{re.escape(last[0])}\s*" if last and last[0].startswith("<|") else ""
        self._start = re.compile(rf"({_A_NAME})(?:{_loosely(after_name)}{other})")

    @classmethod
    def of(cls, written: str) -> "_JsonArguments | None":
        with suppress(ValueError):
            return cls(written[: _json_with(written, _NUMBERS[_KEYS[0]])[1]].rpartition(_NAME)[2])
        return None

    def span(self, written: str, name: str, has_arguments: bool = True) -> tuple[int, int]:
        arguments = written.index("{", written.index(name))
        return written.rindex(name, 0, arguments), _JSON.raw_decode(written, arguments)[1]

    def read(self, reply: str, place: int, end: re.Pattern[str], tools: Tools) -> tuple[Call, int]:
        start = _matched(self._start, reply, place)
        arguments, place = _JSON.raw_decode(reply, start.end())
        return as_call(start[1], arguments), place


class _KeysAndValues:
    def __init__(self, write: Write) -> None:
        (to_key, to_number, to_next), (_, to_text, _) = (self._gaps(write, each) for each in (_NUMBERS, _TEXTS))
        # A text is put in quotes, or is marked in its tag, or looks as any other value does.
        self._quote = to_text.removeprefix(to_number) if to_text.startswith(to_number) else ""
        is_marked = not to_text.startswith(to_number)
        key = rf"(?P<key>{_A_KEY})(?:{_loosely(to_number)}|(?P<is_text>{_loosely(to_text) if is_marked else '(?!)'}))"
        self._first_key, self._next_key = (re.compile(_loosely(gap) + key) for gap in (to_key, to_next))

    @staticmethod
    def _gaps(write: Write, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns what stands before the first key, before its value, and before the next key."""
        parts = f".*{_NAME}", _KEYS[0], str(arguments[_KEYS[0]]), _KEYS[1]
        return _matched(re.compile("(.*?)".join(parts), re.DOTALL), write(_probe(arguments), ""), 0).groups()

    def span(self, written: str, name: str, has_arguments: bool = True) -> tuple[int, int]:
        last = str(_NUMBERS[_KEYS[1]])
        stop = written.index(last, written.index(name)) + len(last) if has_arguments else len(written)
        start = written.rindex(name, 0, stop)
        return start, stop if has_arguments else start + len(name)

    def read(self, reply: str, place: int, end: re.Pattern[str], tools: Tools) -> tuple[Call, int]:
        name, arguments = _matched(re.compile(_A_NAME), reply, place), {}
        place, key = name.end(), self._first_key.match(reply, name.end())
        while key:
            is_text = key["is_text"] is not None or _is_text(tools, name[0], key["key"])
            arguments[key["key"]], place = self._value_at(reply, key.end(), end, is_text)
            key = self._next_key.match(reply, place)
        return as_call(name[0], arguments), place

    def _value_at(self, reply: str, start: int, end: re.Pattern[str], is_text: bool) -> tuple[Any, int]:
        """What ends a value may also stand within its quotes or brackets, so the first end that can be read counts."""
        for stop in re.compile(f"(?={self._next_key.pattern}|{end.pattern})").finditer(reply, start):
            written = reply[start : stop.start()]
            with suppress(*_UNREADABLE):
                return written if is_text and not self._quote else self._value_of(written), stop.start()
            if not self._quote:
                return written, stop.start()
        raise ValueError

    def _value_of(self, written: str) -> Any:
        quote = self._quote
        if len(quote) > 1:
            # Gemma 4 has a token for the quotes, and puts none around keys.
            pieces = written.split(quote)
            pieces[::2] = (re.sub(r"([{,])\s*([^\s{}\[\],:]+):", r'\1"\2":', each) for each in pieces[::2])
            pieces[1::2] = map(json.dumps, pieces[1::2])
            return _JSON.decode("".join(pieces) if len(pieces) % 2 else "")
        with suppress(*_UNREADABLE):
            return _JSON.decode(written)
        with suppress(*_UNREADABLE), warnings.catch_warnings(action="ignore"):
            if isinstance(value := ast.literal_eval(written), bool | list | dict | None) or quote:
                return json.loads(json.dumps(value))
        # Some templates do not escape what they put in quotes.
        return _matched(re.compile(rf"{quote or '(?!)'}(.*){quote}\Z", re.DOTALL), written, 0)[1]


def as_call(name: Any, arguments: Any) -> Call:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError
    return {"name": name, "arguments": arguments}


def _probe(arguments: Mapping[str, Any]) -> list[Call]:
    return [{"name": _NAME, "arguments": arguments}]


def _json_with(written: str, value: Any) -> tuple[dict[str, Any], int, int]:
    """Returns the first JSON object that has this value, with where it starts and stops."""
    for brace in re.finditer("{", written):
        with suppress(ValueError):
            found, stop = _JSON.raw_decode(written, brace.start())
            if value in found.values():
                return found, brace.start(), stop
    raise ValueError


def _decoded(value: Any) -> Any:
    """OpenAI's form holds a call's arguments as JSON text."""
    return _JSON.decode(value) if isinstance(value, str) and value.startswith("{") else value


def _is_text(tools: Tools, name: str, key: str) -> bool:
    for function in (tool.get("function", tool) for tool in tools or ()):
        with suppress(KeyError, TypeError):
            if function["name"] == name:
                return function["parameters"]["properties"][key]["type"] == "string"
    return False


def _loosely(written: str) -> str:
    """Returns a pattern for what a template has written, with any white space, and any call's name and id."""
    units = (each for each in UNITS.findall(written) if each.strip())
    patterns = (re.sub(r"probe_(function|second)|call0000\d", lambda _: _A_NAME, re.escape(each)) for each in units)
    return r"\s*".join(["", *patterns, ""])


def _matched(pattern: re.Pattern[str], text: str, place: int) -> re.Match[str]:
    if not (found := pattern.match(text, place)):
        raise ValueError
    return found


def _common_end(one: str, other: str) -> str:
    ours, theirs = UNITS.findall(one), UNITS.findall(other)
    shared = ""
    while ours and theirs and ours[-1] == theirs.pop():
        shared = ours.pop() + shared
    return shared
