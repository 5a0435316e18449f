"""What `init --objective grpo` needs: the rows of its example, and a built-in reward that fits the user's answers."""

import json
import random
from collections.abc import Sequence
from itertools import combinations_with_replacement
from statistics import median

from llmfoundry.data.rows.examples import Message
from llmfoundry.scoring.built_in import BUILT_IN
from llmfoundry.utils.words import length_in_words

_LARGEST_TERM, _PAIRS_HELD_OUT = 20, 56
_SHARE_SCORED = 0.9
_MOST_WORDS_TO_MATCH = 5
_CHARACTERS_IN_A_TOKEN, _TOKENS_TO_REASON = 3, 256
# A model seldom gets a whole text right at first. Some credit for its words tells its replies apart until it does.
_OF_KINDS = {
    "tool_call_match": (["tool_call_match", "tool_call_parsed"], "for the right calls, and for any that can be read"),
    "json_match": (["json_match", "f1"], "for the right JSON, and for its words"),
    "number_match": (["number_match"], "1 if a reply's last number is that of the row's answer"),
}


def sums() -> tuple[bytes, bytes]:
    """Returns the rows to train on and those to hold out. `a + b` and `b + a` are on the same side."""
    pairs = list(combinations_with_replacement(range(1, _LARGEST_TERM + 1), 2))
    random.Random(0).shuffle(pairs)

    def rows(part: Sequence[tuple[int, ...]]) -> bytes:
        terms = dict.fromkeys(each for pair in part for each in (pair, pair[::-1]))
        return "".join(json.dumps({"prompt": f"What is {a} + {b}?", "total": a + b}) + "\n" for a, b in terms).encode()

    return rows(pairs[_PAIRS_HELD_OUT:]), rows(pairs[:_PAIRS_HELD_OUT])


def objective_lines(references: Sequence[Message]) -> list[str]:
    """Returns the `objective` section for rows that have these answers."""
    rewards, meaning = _rewards_for(references)
    lengths = sorted(len(json.dumps(each.get("tool_calls", ""))) + len(each["content"]) for each in references)
    tokens = 2 * lengths[int(_SHARE_SCORED * len(lengths))] // _CHARACTERS_IN_A_TOKEN
    limit = max(_TOKENS_TO_REASON if rewards == ["number_match"] else 32, 2 ** tokens.bit_length())
    return [
        "objective:",
        "  name: grpo",
        f"  reward_funcs: [{', '.join(rewards)}]  # a guess: {meaning}",
        f"  max_completion_length: {min(limit, 1024)}  # in tokens; raise it if many replies are cut off",
    ]


def _rewards_for(references: Sequence[Message]) -> tuple[list[str], str]:
    said = [[each] for each in references]
    for name, found in _OF_KINDS.items():
        if sum(score is not None for score in BUILT_IN[name](said, said)) >= _SHARE_SCORED * len(said):
            return found
    if median(length_in_words(each["content"]) for each in references) <= _MOST_WORDS_TO_MATCH:
        return ["exact_match", "f1"], "for the row's answer, and for its words"
    return ["rougeL"], "the likeness to the row's answer, which a function of your own may judge better"
