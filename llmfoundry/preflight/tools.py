"""Checks `objective.tools` before any row is read: each has a schema, and the chat template can hold a whole call."""

from dataclasses import replace

from llmfoundry.data.chat.replies import ReplyParser
from llmfoundry.data.chat.template import PROBE_CALL
from llmfoundry.data.chat.tokenization import decode, encode_texts
from llmfoundry.data.chat.tool_results import ResultWriter
from llmfoundry.data.rows.examples import Chat
from llmfoundry.objectives.rl.rollouts import SamplingObjective
from llmfoundry.objectives.rl.tools import Tool
from llmfoundry.preflight.findings import Findings
from llmfoundry.tasks.causal_lm import CausalLMTask
from llmfoundry.tasks.task import Task
from llmfoundry.utils.exceptions import ChatTemplateError, ConfigError, InvalidConversationError
from llmfoundry.utils.key_names import user_key

_QUESTION = {"role": "user", "content": "probe_question"}
_RESULT = {"role": "tool", "name": "probe_function", "content": "probe_result"}


def check_tools(task: Task, findings: Findings) -> None:
    """Gives the task their schemas. It raises what it finds, since every row would fail for the same reason."""
    if not (isinstance(task, CausalLMTask) and isinstance(objective := task.objective, SamplingObjective)):
        return
    if not (codes := objective.settings.tools):
        return
    tools = [findings.attempt(Tool, code) for code in codes]
    toolbox = findings.attempt(lambda: objective.toolbox) if all(tools) else None
    chat = Chat([_QUESTION, PROBE_CALL], [tool.schema for tool in tools if tool])
    if flaw := chat.tools and _flaw_of(task, chat):
        advice = (
            f"Set {user_key('tokenizer.chat_template: chatml')}, which is then saved with the model. A model that has "
            "never called a tool in that form needs a supervised run on a few such chats first."
        )
        findings.errors.append(ConfigError("objective.tools", f"the chat template {flaw}. {advice}"))
    if flaw or not toolbox:
        findings.raise_errors()
    task.tools = chat.tools


def _flaw_of(task: CausalLMTask, chat: Chat) -> str | None:
    tokenizer, template = task.tokenizer, task.template
    try:
        if template.leaves_out_tools(replace(chat, messages=[_QUESTION])):
            return "leaves out the tools, so the model would not know of them"
        (call,) = template.replies(chat)
        prompt, reply = encode_texts(tokenizer, [call.context, template.split_at_end_of_turn(call.text)[0]])
        parsed = ReplyParser(tokenizer, template).parse(prompt, reply, reply[-1:], chat.tools)
        if parsed.calls != [each["function"] for each in chat.messages[-1]["tool_calls"]]:
            return "writes a call in a form that cannot be read back"
        answered, writer = replace(chat, messages=[*chat.messages, _RESULT]), ResultWriter(tokenizer, template)
        if _RESULT["content"] not in decode(tokenizer, writer.ids_after(answered, reply[-1])):
            return "leaves out a tool's result"
    except InvalidConversationError:
        return "leaves out the model's calls"
    except ChatTemplateError as error:
        return f"fails on a chat with tools: {error.inner_message}"
    return None
