"""TRL, given the same tokens and labels as ours."""

from typing import Any

from benchmarks.measuring import MODEL

_MESSAGE = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_MESSAGE = (
    "{{ '<|im_start|>' + message['role'] + '\n' }}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}"
)


def marked_tokenizer(name: str = MODEL) -> Any:
    """SmolLM2's, with the markers that TRL needs around each reply and its end token."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert _MESSAGE in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(_MESSAGE, _MARKED_MESSAGE)
    return tokenizer
