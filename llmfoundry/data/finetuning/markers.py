"""Detects chat template markers, such as <|im_end|>, in text that should not contain them."""

import re
from typing import Any

from llmfoundry.data.finetuning.template import ChatTemplate

# What a special token looks like, such as <|im_end|>, <turn|>, <end_of_turn> or [INST].
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?INST]")
# Text that ChatML, Llama 2 and 3, Mistral, Gemma, Phi or Zephyr has formatted starts with one of these.
_COMMON_OPENINGS = (
    "<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "[INST]", "<s>[INST]", "<s> [INST]",
    "<start_of_turn>", "<bos><start_of_turn>", "<|system|>", "<|user|>",
)  # fmt: skip
_SHORTEST_GENERATION_PROMPT = 6


class TurnMarkers:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        sample, generation_prompt = template.sample
        tokens = {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
        written = list(dict.fromkeys(_MARKER.findall(sample)))
        self.not_tokens = [marker for marker in written if marker not in tokens]
        """The template's markers that the tokenizer splits into pieces."""

        own = [*written, *filter(None, [tokenizer.bos_token])]
        self._openings = (*own, *_COMMON_OPENINGS)
        self._closings = (*written, *filter(None, [tokenizer.eos_token]))
        self._foreign = tuple(
            opening
            for opening in _COMMON_OPENINGS
            if not any(marker in tokens or marker in written for marker in _MARKER.findall(opening))
        )
        ending = generation_prompt.strip()
        self._generation_prompts = (ending,) if len(ending) >= _SHORTEST_GENERATION_PROMPT else ()

    def opens_or_closes(self, text: str) -> bool:
        """Whether a marker stands at either end of a text. One in the middle is likely to be quoted."""
        text = text.strip()
        return text.startswith(self._openings) or text.endswith(self._closings)

    def is_templated(self, prompt: str) -> bool:
        """Whether a prompt has been through a chat template."""
        prompt = prompt.strip()
        return prompt.startswith(self._openings) or prompt.endswith(self._generation_prompts)

    def is_foreign(self, text: str) -> bool:
        """Whether a text starts with the markers of another model's template."""
        return text.lstrip().startswith(self._foreign)
