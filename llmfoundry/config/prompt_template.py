"""`dataset.prompt_template`: a Jinja template that writes a row's prompt from some of its columns."""

from functools import lru_cache
from typing import Any, NamedTuple

VARIABLES = "prompt", "input", "system"


class PromptTemplate(NamedTuple):
    template: Any
    variables: frozenset[str]
    """Those of `VARIABLES` that it reads."""


@lru_cache
def compile_prompt_template(source: str) -> PromptTemplate:
    """Raises a `ValueError` if `source` is no such template."""
    import jinja2.meta
    import jinja2.sandbox

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(keep_trailing_newline=True)
    try:
        template, variables = sandbox.from_string(source), jinja2.meta.find_undeclared_variables(sandbox.parse(source))
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"it is not valid Jinja: {str(error.message).rstrip('.')}") from None
    if unknown := sorted(variables.difference(VARIABLES)):
        raise ValueError(f"it can read prompt, input and system, not {unknown[0]}. Name those columns in columns")
    if "prompt" not in variables:
        raise ValueError("it must have {{ prompt }}")
    return PromptTemplate(template, frozenset(variables))
