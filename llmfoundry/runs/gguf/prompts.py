"""The chat template for llama.cpp and the Modelfile for Ollama. Both put a prompt in the form that `generate` does."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from llmfoundry.data.finetuning.examples import Chat
from llmfoundry.data.finetuning.reshaping import write_prompt
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.utils.exceptions import ChatTemplateError

_PLACEHOLDER = re.compile("llmfoundry(?:system|user|assistant)")
_IS_LAST = "eq (len (slice $.Messages $i)) 1"


@dataclass(frozen=True)
class PromptFormat:
    task: CausalLMTask

    @property
    def bos(self) -> str:
        """The text of the BOS token if the tokenizer adds one to every text, and otherwise nothing."""
        tokenizer = self.task.tokenizer
        return tokenizer.bos_token if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id else ""

    @property
    def opening(self) -> str:
        """The text before the first message, if the caller gives no system prompt."""
        return self._around_one_prompt()[0]

    def jinja(self, saved_template: str | None) -> str:
        """Returns the model's template with the run's system prompt as the default, or one for prompts without it."""
        if not (self.task.is_templated and saved_template):
            before, after = self._around_one_prompt()
            return f"{{{{ {_quoted(before)} + messages[-1]['content'] + {_quoted(after)} }}}}"
        config, lines = self.task.config, []
        if system := config.first_dataset.system_prompt:
            message = f"{{'role': 'system', 'content': {_quoted(system)}}}"
            lines.append("{% if messages and messages[0]['role'] != 'system' %}")
            lines.append(f"{{% set messages = [{message}] + messages %}}{{% endif %}}")
        if (thinks := config.tokenizer.chat_template_kwargs.get("enable_thinking")) is not None:
            # llama-server always passes this variable, so the default in the saved template would never apply.
            lines.append(f"{{% set enable_thinking = {json.dumps(bool(thinks))} %}}")
        return "\n".join([*lines, saved_template])

    def modelfile(self, model_file: str, stop_tokens: Sequence[str]) -> str:
        stops = (f'PARAMETER stop "{token}"' for token in stop_tokens if not re.search(r'["\r\n]', token))
        return "\n".join([f"FROM ./{model_file}", f'TEMPLATE """{self._go_template()}"""', *stops, ""])

    def _go_template(self) -> str:
        """Ollama does not read Jinja. This writes the texts that our template puts between the messages of a chat."""
        opening, closing = self._around_one_prompt()
        opening = _go_text(opening.removeprefix(self.bos))
        if not self.task.is_templated:
            return f"{opening}{{{{ .Prompt }}}}{_go_text(closing)}"
        _, before_reply, after_reply, _ = map(_go_text, self._between("user", "assistant", "user"))
        try:
            before_system, after_system, _ = self._between("system", "user")
            with_system = f"{_go_text(before_system.removeprefix(self.bos))}{{{{ .System }}}}{_go_text(after_system)}"
        except (ChatTemplateError, ValueError):
            # The template has no place for a system prompt.
            with_system = opening + "{{ .System }}" + _go_text("\n\n")
        return (
            f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{opening}{{{{ end }}}}\n"
            f"{{{{- range $i, $_ := .Messages }}}}{{{{ $last := {_IS_LAST} }}}}\n"
            f'{{{{- if eq .Role "user" }}}}{{{{ .Content }}}}'
            f"{{{{ if $last }}}}{_go_text(closing)}{{{{ else }}}}{before_reply}{{{{ end }}}}\n"
            f'{{{{- else if eq .Role "assistant" }}}}{{{{ .Content }}}}'
            f"{{{{ if not $last }}}}{after_reply}{{{{ end }}}}\n"
            "{{- end }}{{ end }}"
        )

    def _around_one_prompt(self) -> tuple[str, str]:
        dataset = self.task.config.first_dataset
        if self.task.is_templated:
            pieces = self._between("user", system=dataset.system_prompt)
        else:
            system = f"{dataset.system_prompt}\n\n" if dataset.system_prompt else ""
            pieces = _PLACEHOLDER.split(self.bos + system + write_prompt(dataset, "llmfoundryuser"))
        return pieces[0], pieces[-1]

    def _between(self, *roles: str, system: str | None = None) -> list[str]:
        """Returns the texts before, between and after messages of these roles, up to where the reply begins."""
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": role, "content": f"llmfoundry{role}"} for role in roles]
        renderer = self.task.template.renderer
        return _PLACEHOLDER.split(renderer.render(Chat(messages), [*map(renderer.adapted, messages)], True))


def _quoted(text: str) -> str:
    """Returns a string literal that Jinja and Go both read as `text`. It never has three quotes in a row."""
    return json.dumps(text, ensure_ascii=False)


def _go_text(text: str) -> str:
    return f"{{{{ {_quoted(text)} }}}}" if text else ""
