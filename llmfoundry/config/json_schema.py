"""The JSON Schema of our YAML, with which editors complete and check keys.

It describes what a file may say, which is more than the types of the validated config: `${...}`, null, the keys that
have no effect, and the short forms that validators accept.
"""

import ast
import inspect
import json
import sys
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llmfoundry.config.duration import Duration
from llmfoundry.config.schema.engines import DeepSpeedConfig, DeepSpeedSection
from llmfoundry.config.schema.objective import FrozenModelConfig, ObjectiveConfig
from llmfoundry.config.schema.run import PRECISION_ALIASES, UserConfig
from llmfoundry.config.schema.section import Section
from llmfoundry.config.schema.task import TaskConfig

Schema = dict[str, Any]

_NULL_OR_REFERENCE = {"type": ["null", "string"], "pattern": r"\$\{"}
_TEXT = {"type": "string"}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_OTHER_FORMS: dict[str, Schema] = {
    "precision": {"enum": [*PRECISION_ALIASES, 16, 32]},
    "disable_grad": _TEXT,
    "preprocessing_fn": {"type": "object"},
}


@cache
def json_schema_text() -> str:
    schema = UserConfig.model_json_schema(schema_generator=_Generator)
    schema["properties"]["variables"] = {"type": ["object", "null"], "description": "Values of your own, for ${...}."}
    about = {"title": "llmfoundry", "description": "The YAML file of a run."}
    return json.dumps({"$schema": _Generator.schema_dialect, **schema, **about}, indent=1) + "\n"


@cache
def meanings(section: type[Section]) -> dict[str, str]:
    """Returns the docstring under each field. pydantic could read them, but would at every import."""
    module = ast.parse(inspect.getsource(sys.modules[section.__module__]))
    (definition,) = (each for each in module.body if isinstance(each, ast.ClassDef) and each.name == section.__name__)
    bases = (each for each in section.__bases__ if issubclass(each, Section) and each is not Section)
    found = {key: meaning for base in bases for key, meaning in meanings(base).items()}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(docstring))):
                found[key] = " ".join(docstring.split())
    return found


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        # pydantic leaves a bound under its own name if a validator comes before it.
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_plain_schema(self, schema: Any) -> Schema:
        description = "A number with a unit: ba (steps), ep, sp (examples), tok, dur, or for an interval s, min or h."
        return {"type": ["string", "number"], "description": description}

    def encode_default(self, default: Any) -> Any:
        return str(default) if isinstance(default, Duration) else super().encode_default(default)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        section, described = schema["cls"], super().model_schema(schema)
        own = described["properties"]
        described["properties"] = keys = {key: _as_written(section, key, value) for key, value in own.items()}
        for key, reason in section.NO_EFFECT.items():
            keys[key] = {"description": f"No effect: {reason}.", "deprecated": True}
        for key, reason in section.REFUSED.items():
            keys[key] = {"description": f"Refused: {reason}.", "enum": [None, False]}
        # Some sections may be written as a text: the value of their key `name`, a model's name, or a file's.
        if issubclass(section, TaskConfig | ObjectiveConfig):
            return {"anyOf": [described, own["name"]]}
        return {"anyOf": [described, _TEXT]} if section in (FrozenModelConfig, DeepSpeedConfig) else described


def _as_written(section: type[Section], key: str, validated: Schema) -> Schema:
    """Returns the schema of all that a file may say for a key, with the default and meaning where editors look."""
    notes = {"default": validated.get("default"), "description": meanings(section).get(key)}
    bare = {name: value for name, value in validated.items() if name != "default"}
    forms = [each for each in bare.get("anyOf", [bare]) if each != {"type": "null"}]
    forms.append(_NULL_OR_REFERENCE)
    if issubclass(section, DeepSpeedSection):
        forms.append({"const": "auto"})
    if key in _OTHER_FORMS:
        forms.append(_OTHER_FORMS[key])
    return {"anyOf": forms, **{name: note for name, note in notes.items() if note is not None}}
