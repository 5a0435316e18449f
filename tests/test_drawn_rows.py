"""Whatever is in a row or a file, the error is one of ours. `--exhaustive` draws many more rows."""

import json
from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.masks import WITH_TOOLS
from support.models import make_tokenizer

from llmfoundry.config.schema.data import LoaderConfig
from llmfoundry.data.chat.encoding import RowEncoder
from llmfoundry.data.chat.template import ChatTemplate
from llmfoundry.data.encoder import EncodedRow, encode_raw
from llmfoundry.data.readers.files import read_rows
from llmfoundry.data.readers.reader import ReadOptions
from llmfoundry.data.rows.formats import EXAMPLE_KEYS
from llmfoundry.utils.exceptions import UserError

TOKENIZER = make_tokenizer(WITH_TOOLS)
TEMPLATE = ChatTemplate(TOKENIZER)
INNER_KEYS = """role content from value tool_calls function_call function name arguments type text weight thinking parts
data additional_kwargs loss toolUse toolResult functionResponse reasoningContent json toolSpec functionDeclarations"""
WORDS = "user assistant system tool gpt human function_call tool_use tool_result text [] {} [1"
SCALARS = st.one_of(
    st.sampled_from([None, True, False, 0, 1, -1, 2, 0.5, 10**30, float("inf"), "", *WORDS.split()]),
    st.text(max_size=4),
)


VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER_KEYS.split()), inner, max_size=3),
    max_leaves=6,
)
EXTRAS = st.dictionaries(st.sampled_from(INNER_KEYS.split()), VALUES, max_size=1)
MESSAGES = st.builds(
    lambda roles, extras: [
        {"role": role, "content": "a cat", **extra} for role, extra in zip(roles, extras, strict=False)
    ],
    st.sampled_from([["user", "assistant"], ["system", "assistant"], ["user", "assistant", "tool", "assistant"]]),
    st.lists(EXTRAS, min_size=4, max_size=4),
)
ROWS = st.one_of(
    VALUES,
    st.dictionaries(st.sampled_from([*EXAMPLE_KEYS, "chosen", "rejected"]), VALUES | MESSAGES, max_size=4),
    st.builds(
        lambda key, messages, more: {**more, key: messages},
        st.sampled_from(["messages", "conversations"]),
        MESSAGES,
        st.dictionaries(
            st.sampled_from(["tools", "chat_template_kwargs", "system", "history", "toolConfig"]), VALUES, max_size=1
        ),
    ),
)
LENGTHS = st.sampled_from([1, 12, 99])
FILE_NAMES = st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl"])
PIECES = st.sampled_from([b"prompt", b"response", b"\xff", b"\0", *(bytes([c]) for c in b',;\t"\n\r[]{}: 1')])


def test_rows(exhaustive):
    @settings(max_examples=2000 if exhaustive else 400)
    @given(ROWS, st.booleans(), LENGTHS)
    def check(row, ignore_extra_keys, length):
        dataset = {"path": "unused", "ignore_extra_keys": ignore_extra_keys, "max_seq_len": length}
        encoder = RowEncoder(TOKENIZER, TEMPLATE, LoaderConfig.model_validate({"dataset": dataset}).dataset)
        encoded = encode_raw(encoder, json.dumps(row))
        if isinstance(encoded, EncodedRow):
            assert encoded.sequences or encoded.shortfalls
            for each in encoded.sequences:
                assert len(each.ids) == len(each.labelled) <= length
                assert not each.labelled[0]

    check()


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(FILE_NAMES, st.lists(PIECES))
def test_files(tmp_path, name, pieces):
    (tmp_path / name).write_bytes(b"".join(pieces))
    with suppress(UserError):
        assert all(line >= 1 for line, _ in read_rows(str(tmp_path / name), ReadOptions(EXAMPLE_KEYS)))
