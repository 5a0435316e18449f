"""The chat template that is saved with a model. With it, any server writes a request as training wrote its prompts."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from llmfoundry.config.schema.data import FormatConfig, compile_prompt_template
from llmfoundry.data.chat.template import Renderer
from llmfoundry.data.chat.tokenization import adds_bos
from llmfoundry.data.images.image import PLACEHOLDER

# Our own commands apply `prompt_template` and write plain prompts themselves, so they skip what lies between these.
_BEGIN, _END = "{# llmfoundry: for servers #}", "{# llmfoundry: end #}"
_FOR_SERVERS = re.compile(f"{re.escape(_BEGIN)}.*?{re.escape(_END)}", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u(\w{4})|\\)")
_CONTENT = "llmfoundrycontent"
_READ_PROMPT = "{% set prompt = message['content'] if message['content'] is string else message['content'][0].text %}"


def served_template(
    source: Any, tokenizer: Any, renderer: Renderer, dataset: FormatConfig, is_templated: bool, has_images: bool = False
) -> Any:
    """Returns `source`, or each of a dict of templates, with the run's system prompt and `prompt_template` in it."""
    if isinstance(source, Mapping):
        run = tokenizer, renderer, dataset, is_templated, has_images
        return {key: served_template(each, *run) for key, each in source.items()}
    if is_templated:
        return _writing_prompts(renderer, dataset, has_images) + _adding_system_prompt(renderer, dataset) + source
    # A model that was trained on documents keeps its template. One that needs no more than the bare prompt gets none.
    if dataset.apply_chat_template or not (source or dataset.system_prompt or dataset.prompt_template):
        return source
    plain = f"{{% if true %}}{plain_template(tokenizer, dataset)}{{% else %}}"
    return f"{_BEGIN}{plain}{_END}{source or ''}{_BEGIN}{{% endif %}}{_END}"


def plain_template(tokenizer: Any, dataset: FormatConfig) -> str:
    """Returns a template that writes the last message as the prompt of a run that used no chat template."""
    bos = tokenizer.bos_token if adds_bos(tokenizer) else ""
    opening = bos + (f"{dataset.system_prompt}\n\n" if dataset.system_prompt else "")
    return f"{{{{ {_literal(opening)} }}}}{{% set message = messages[-1] %}}{_READ_PROMPT}{_prompt_writer(dataset)}"


def for_training(template: Any) -> Any:
    """Returns a saved template, or each of a dict of them, without the parts that only a server needs."""
    if isinstance(template, Mapping):
        return {name: for_training(each) for name, each in template.items()}
    return _FOR_SERVERS.sub("", template or "") or None


def _adding_system_prompt(renderer: Renderer, dataset: FormatConfig) -> str:
    if not dataset.system_prompt:
        return ""
    message = _literal(renderer.adapted({"role": "system", "content": dataset.system_prompt}))
    return (
        "{% if messages and messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{message}] + messages %}}{{% endif %}}\n"
    )


def _writing_prompts(renderer: Renderer, dataset: FormatConfig, has_images: bool) -> str:
    if not dataset.prompt_template:
        return ""
    written = _literal(renderer.adapted({"role": "user", "content": _CONTENT})).replace(_literal(_CONTENT), "written")
    is_text = "message['content'] is string or (message['content'] | length == 1 and message['content'][0].text)"
    return (
        f"{_BEGIN}{{% set rewritten = namespace(messages=[]) %}}{{% for message in messages %}}"
        f"{{% if message['role'] == 'user' and ({is_text}) %}}"
        f"{_READ_PROMPT}{{% set written %}}{_prompt_writer(dataset)}{{% endset %}}"
        f"{{% set rewritten.messages = rewritten.messages + [{written}] %}}"
        f"{_writing_around_images(dataset) if has_images else ''}"
        "{% else %}{% set rewritten.messages = rewritten.messages + [message] %}{% endif %}"
        f"{{% endfor %}}{{% set messages = rewritten.messages %}}{_END}"
    )


def _writing_around_images(dataset: FormatConfig) -> str:
    """Returns the branch for a request with images. As in a row, they come first unless the text gives them a place."""
    place = _literal(PLACEHOLDER)
    return (
        "{% elif message['role'] == 'user' %}"
        "{% set images = message['content'] | rejectattr('type', 'equalto', 'text') | list %}"
        f"{{% set first = {place} * images | length %}}{{% set asked %}}{{% for part in message['content'] %}}"
        f"{{{{ part['text'] if part['type'] == 'text' else {place} }}}}{{% endfor %}}{{% endset %}}"
        "{% set prompt = asked[first | length :] if asked.startswith(first) else asked %}"
        f"{{% set written %}}{_prompt_writer(dataset)}{{% endset %}}{{% set rewritten.parts = [] %}}"
        f"{{% for text in (written if {place} in written else first + written).split({place}) %}}"
        "{% set own = [{'type': 'text', 'text': text}] if text else [] %}"
        "{% set rewritten.parts = rewritten.parts + own + images[loop.index0 : loop.index] %}{% endfor %}"
        "{% set rewritten.messages = rewritten.messages + [{'role': 'user', 'content': rewritten.parts}] %}"
    )


def _prompt_writer(dataset: FormatConfig) -> str:
    return "".join(_with_quoted_text(dataset.prompt_template or "{{ prompt }}"))


def _with_quoted_text(source: str) -> Iterator[str]:
    """Yields a template's pieces with its text as literals, since a chat template trims the space around tags."""
    for _, kind, value in compile_prompt_template(source).template.environment.lex(source):
        if kind == "data":
            yield f"{{{{ {_literal(value)} }}}}"
        elif not kind.startswith(("comment", "raw")):
            yield value


def _literal(value: object) -> str:
    """Returns JSON, which Jinja reads too. Rare control characters stay raw, since llama.cpp knows no such escapes."""
    return _ESCAPE.sub(
        lambda found: chr(int(found[1], 16)) if found[1] else found[0], json.dumps(value, ensure_ascii=False)
    )
