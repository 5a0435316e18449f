"""How near a text is to its reference. Every measure goes from 0 to 100."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import mean

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ROUGES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


def exact_and_f1(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """SQuAD's. A prediction is held against the best of its references."""
    exact, f1 = [], []
    for prediction, answers in zip(predictions, references, strict=True):
        found, wanted = _words(prediction), [*map(_words, answers or [""])]
        exact.append(found in wanted)
        f1.append(max(_f1(found, each) for each in wanted))
    return {"exact": 100 * mean(exact), "f1": 100 * mean(f1)}


def rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    # rougeLsum takes a line for a sentence.
    sides = ([_SENTENCE_END.sub("\n", text) for text in texts] for texts in (references, predictions))
    scores = [*map(RougeScorer(_ROUGES, tokenizer=_AnyLetters()).score, *sides)]
    return {name: 100 * mean(each[name].fmeasure for each in scores) for name in _ROUGES}


def bleu_and_chrf(predictions: list[str], references: list[str], language: str | None = None) -> dict[str, float]:
    import sacrebleu

    # Chinese has no spaces to count words by.
    words = "zh" if str(language).startswith("zh") else "13a"
    bleu = sacrebleu.corpus_bleu(predictions, [references], tokenize=words, force=True)
    return {"bleu": bleu.score, "chrf": sacrebleu.corpus_chrf(predictions, [references]).score}


class _AnyLetters:
    """rouge-score's own tokenizer drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return "".join(letter if _is_in_a_word(letter) else " " for letter in text.lower()).split()


def _is_in_a_word(letter: str) -> bool:
    """So are the vowel signs of Indian scripts, and the joiners of Persian."""
    return letter.isalnum() or unicodedata.category(letter).startswith("M") or letter in "\u200c\u200d"


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def _f1(found: list[str], wanted: list[str]) -> float:
    return 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted)) if found or wanted else 1.0
