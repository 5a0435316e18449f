"""Maps each task's name to its class."""

from llmfoundry.tasks.answering import AnsweringTask
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.classification import MultiLabelTask, SingleLabelTask
from llmfoundry.tasks.entities import EntityTask
from llmfoundry.tasks.seq2seq import SummarizationTask, TextToTextTask, TranslationTask
from llmfoundry.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "text-generation": CausalLMTask,
    "text-to-text": TextToTextTask,
    "text-classification": SingleLabelTask,
    "multi-label-classification": MultiLabelTask,
    "token-classification": EntityTask,
    "question-answering": AnsweringTask,
    "summarization": SummarizationTask,
    "translation": TranslationTask,
}
