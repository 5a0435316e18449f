"""The user's own functions and classes: how a key names one, and how it is loaded, called and told to have changed.

A name is `path/to/file.py:name` or `module:name`. An object that is given from Python gets such a name too, so that a
config stays plain text. If nothing could import the object, its name is known only to the process that was given it.
"""

import functools
import hashlib
import importlib
import inspect
import re
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic_core import core_schema

from llmfoundry.config.schema.section import Section, dotted
from llmfoundry.utils.exceptions import ConfigError, UserCodeError
from llmfoundry.utils.secrets import map_settings
from llmfoundry.utils.words import nearest_name

S = TypeVar("S", bound=Section)
T = TypeVar("T")

BUILT_IN_SCORERS = "exact_match", "rougeL", "f1", "json_match", "number_match", "tool_call_match", "tool_call_parsed"

_FORMS = "path/to/file.py:name or module:name"
_LIBRARIES = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), "<frozen")

_given: dict[str, Any] = {}
"""The objects that nothing could import, by the names that stand for them."""

_first_digests: dict[tuple[str, int], str] = {}
_once_empty: dict[int, Any] = {}
"""Lists, dicts and sets that were empty when a digest first met them. They collect results, and are no settings."""

_postponed: ContextVar[list[UserCodeError] | None] = ContextVar("postponed", default=None)


class UserCode(str):
    """The type of every key that names the user's code. A word without a colon is left to the key, as a built-in."""

    key = ""
    """The key or the flag that has this name, for messages."""

    is_trusted = True
    """False for a name in a stored run, if the user has not allowed its code to run."""

    @classmethod
    def of(cls, named: Any, key: str = "", is_trusted: bool = True) -> Self:
        """Takes a name, or the function or class itself."""
        code = cls(named if isinstance(named, str) else _name_of(named))
        code.key, code.is_trusted = key, is_trusted
        return code

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        def take(written: Any, as_text: Callable[[Any], str]) -> UserCode:
            return written if isinstance(written, cls) else cls(as_text(written))

        return core_schema.no_info_wrap_validator_function(take, core_schema.str_schema(min_length=1))

    @property
    def is_users(self) -> bool:
        return ":" in self and not self.model

    @property
    def model(self) -> str:
        """The folder or the name on the hub that a scorer may be in place of a function, without its `#label`."""
        place = self.partition("#")[0]
        is_model = ":" not in place and not place.endswith(".py") and ("/" in place or Path(place).is_dir())
        return place if is_model and self not in BUILT_IN_SCORERS else ""

    @property
    def name(self) -> str:
        """The bare name of the function, the class or the model."""
        if self.model:
            parts = [part for part in Path(self.model).parts if part != "final"]
            return "_".join(filter(None, (*parts[-1:], self.partition("#")[2])))
        return self.rpartition(":")[2].partition("#")[0].rpartition(".")[2].strip("<>")

    @property
    def path(self) -> str:
        """The file that this name starts with, if any."""
        return place if (place := self.rpartition(":")[0]).endswith(".py") else ""

    def load(self, known: Iterable[str] = ()) -> Any:
        """Returns the object. `known` are the key's built-in names, which the message for a bare word lists."""
        place, _, attribute = self.rpartition(":")
        if not (place and attribute):
            names = f", or one of {listed}" if (listed := ", ".join(known)) else ""
            raise ConfigError(self.key, f"found {str(self)!r}. Write {_FORMS}{names}.")
        self.check_trusted()
        if self in _given:
            return _given[self]
        attribute, is_from_python, _ = attribute.partition("#")
        if is_from_python:
            with suppress(KeyError, AttributeError):
                return functools.reduce(getattr, attribute.split("."), sys.modules[place])
            reason = f"{attribute} was given from Python, and this process does not have it."
            raise ConfigError(self.key, f"{reason} Give it again, or put it in a file and write {_FORMS}.")
        found: Any = run_file(place, self.key) if self.path else self._import(place)
        for part in attribute.split("."):
            if not hasattr(found, part):
                hint = f" The nearest name is {nearest}." if (nearest := nearest_name(part, dir(found))) else ""
                raise ConfigError(self.key, f"{place} has no {attribute}.{hint}")
            found = getattr(found, part)
        return found

    def load_function(self, *arguments: str, known: Iterable[str] = ()) -> Callable[..., Any]:
        """Returns the function, which must take these positional arguments if any are listed."""
        function = self.load(known)
        if not callable(function):
            raise ConfigError(self.key, f"{self.name} must be a function, and is a {type(function).__name__}.")
        if arguments and (misfit := misfit_of(function, *arguments)):
            raise ConfigError(self.key, f"{self.name} must take ({', '.join(arguments)}): {misfit}")
        return function

    def load_class(self, base: type[T]) -> type[T]:
        found = self.load()
        if not (isinstance(found, type) and issubclass(found, base)):
            reason = f"{self.name} must be a subclass of llmfoundry.{base.__name__}{defined_at(found)}."
            raise ConfigError(self.key, reason)
        return found

    def check_trusted(self) -> None:
        if not self.is_trusted:
            reason = f"this needs to run {self}, which the run names. If you have read that code and trust it,"
            raise ConfigError(self.key, f"{reason} add --trust-code, or trust_code=True in Python.")

    def digest(self) -> str:
        """Returns a hash of the code as it was when first asked for, before running it could change its variables."""
        found = self.load()
        return _first_digests.setdefault((self, id(found)), self.rpartition(":")[2].partition("#")[2] or _digest(found))

    def error(self, reason: str) -> UserCodeError:
        """Returns the error for a wrong result. `reason` goes on from the function's name."""
        return UserCodeError(self.key, f"{self.name} {reason}")

    @contextmanager
    def calling(self, file: str | None = None, line: int | None = None) -> Iterator[None]:
        """Reports what the block raises as an error of this code, on the row at `file` and `line`."""
        try:
            yield
        except (UserCodeError, MemoryError):
            raise
        except Exception as error:
            # A step that runs out of memory is tried again in smaller parts.
            if type(error).__name__ == "OutOfMemoryError":
                raise
            raise self.error(f"raised {describe_error(error)}").at(file, line) from error

    def _import(self, module: str) -> types.ModuleType:
        _look_in(Path.cwd())
        try:
            return importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise ConfigError(self.key, f"cannot import {self}: {describe_error(error)}") from error


def with_names_for_objects(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the settings with a name in the place of each function, class or callback, and those names by key."""
    names: dict[str, str] = {}

    def named(key: str, value: Any) -> Any:
        if callable(value) or hasattr(value, "on_step_end"):
            return names.setdefault(key, _name_of(value, names.values()))
        return list(value) if type(value) is tuple else value

    return map_settings(settings, named), names


def _name_of(given: Any, taken: Collection[str] = ()) -> str:
    """Returns the name that stands for an object. Another object may look the same, so it gets none that is `taken`."""
    inner = given.func if isinstance(given, functools.partial) else given
    name = getattr(inner, "__qualname__", None) or getattr(inner, "__name__", type(inner).__name__)
    module = getattr(inner, "__module__", None) or "__main__"
    with suppress(KeyError, AttributeError):
        if module != "__main__" and functools.reduce(getattr, name.split("."), sys.modules[module]) is given:
            return f"{module}:{name}"
    # The name that it was defined with may have been replaced by the one that it is to be logged under.
    name = ".".join([*name.split(".")[:-1], getattr(inner, "__name__", name.rpartition(".")[2])])
    stand_in = f"{module}:{name}#{_digest(given)}"
    while stand_in in taken and _given[stand_in] is not given:
        stand_in += "+"
    _given[stand_in] = given
    return stand_in


def code_in(section: Section) -> dict[str, UserCode]:
    """Returns each name of code in a config by its dotted key."""
    return dict(_code_in(section, ""))


def with_each_code(section: S, change: Callable[[str, UserCode], UserCode]) -> S:
    return section.with_changes({key: change(key, code) for key, code in code_in(section).items()})


def run_file(path: str, key: str) -> types.ModuleType:
    """Runs a Python file as a module. It is run once for all the keys that name it, and again if it has been edited."""
    file = Path(path).absolute()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise ConfigError(key, f"cannot read {path}: {error.strerror}.") from None
    name = f"{file.stem.replace('.', '_')}_{hashlib.sha256(bytes(file) + source).hexdigest()[:8]}"
    _look_in(file.parent)
    if name not in sys.modules:
        # Dataclasses and pickle look a class's module up while it is run.
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise ConfigError(key, f"cannot run {path}: {describe_error(error)}") from error
    return sys.modules[name]


def misfit_of(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> str | None:
    """Says why `function` cannot be called with these arguments, if its signature shows that."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        return f"it takes ({', '.join(signature.parameters)}){defined_at(function)}, so {error}."
    return None


def defined_at(defined: Any) -> str:
    code = getattr(defined, "__code__", None)
    return f" at {code.co_filename}:{code.co_firstlineno}" if code else ""


def mentions(code: Any, pattern: re.Pattern[str]) -> bool:
    """Whether the pattern is in a text that the code reads, also through the other functions of its module."""
    return any(map(pattern.search, _outline_of(code)))


def describe_error(error: BaseException) -> str:
    """Returns an exception with the last line of the user's own that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_LIBRARIES)]
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg}, at {error.filename}:{error.lineno}."
    if not own:
        return f"{error!r}."
    return f"{error!r} at {own[-1].filename}:{own[-1].lineno}" + (f": {own[-1].line}" if own[-1].line else ".")


@contextmanager
def postponing_errors() -> Iterator[None]:
    """For the user's code in a pass that all ranks must finish. Under `holding_errors`, its error is only noted."""
    try:
        yield
    except UserCodeError as error:
        if (held := _postponed.get()) is None:
            raise
        held.append(error)


@contextmanager
def holding_errors(held: list[UserCodeError]) -> Iterator[None]:
    """Adds postponed errors to `held`. The caller raises them once the ranks can do so together."""
    token = _postponed.set(held)
    try:
        yield
    finally:
        _postponed.reset(token)


def _look_in(folder: Path) -> None:
    """Lets the user's code import its neighbours. The folder comes last, so that it hides no library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _code_in(value: Any, key: str) -> Iterator[tuple[str, UserCode]]:
    if isinstance(value, UserCode):
        yield key, value
    elif isinstance(value, Section | list | dict):
        items = enumerate(value) if isinstance(value, list) else dict(value).items()
        for name, item in items:
            yield from _code_in(item, dotted(key, name))


def _digest(code: Any) -> str:
    return hashlib.sha256("\n".join(_outline_of(code)).encode(errors="replace")).hexdigest()[:8]


def _outline_of(code: Any) -> Iterator[str]:
    return _outline(code, getattr(getattr(code, "func", code), "__module__", None), {})


def _outline(value: Any, module: str | None, seen: dict[int, Any]) -> Iterator[str]:
    """Yields what decides how `value` behaves: its bytecode, and the values and code of its own module that it reads.

    Comments, line numbers and the rest of its file are not in that, nor are the insides of other modules.
    """
    inner: Iterable[Any] = ()
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif id(value) in seen or id(value) in _once_empty:
        return
    elif isinstance(value, list | dict | set) and not value:
        _once_empty[id(value)] = value
    elif isinstance(value, list | tuple | dict):
        inner = value.items() if isinstance(value, dict) else value
    elif isinstance(value, set | frozenset):
        inner = sorted(value, key=repr)
    elif isinstance(value, types.CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, functools.partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(value, types.MethodType):
        inner = value.__func__, value.__self__
    elif isinstance(value, staticmethod | classmethod | property):
        inner = [value.fget if isinstance(value, property) else value.__func__]
    elif getattr(value, "__module__", None) != module or isinstance(value, types.ModuleType):
        # A tensor or a pattern shows its value. An address would differ in the next process.
        is_named = isinstance(value, type | types.FunctionType | types.ModuleType)
        shown = value.__name__ if is_named else repr(value)
        yield type(value).__name__ if " at 0x" in shown else shown
    elif isinstance(value, types.FunctionType):
        read = []
        # A cell is empty until the function around it has set the variable.
        with suppress(ValueError):
            read = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        inner = value.__code__, value.__defaults__, value.__kwdefaults__, read, used
    elif isinstance(value, type):
        own = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("_")}
        inner = value.__bases__, own
    else:
        inner = type(value), getattr(value, "__dict__", None)
    seen[id(value)] = value
    for each in inner:
        yield from _outline(each, module, seen)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)
