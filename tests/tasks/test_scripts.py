"""No check and no score depends on the script that a text is written in."""

import pytest
from support.configs import changed
from support.data import write_jsonl
from support.masks import SHORT, chat, encode, marked
from support.tasks import make_pretrained, reply_scores

import llmfoundry
from llmfoundry.data.encoder import Shortfall
from llmfoundry.tasks.metrics import exact_and_f1, rouge
from llmfoundry.utils.exceptions import InvalidConversationError

TEXTS = ["a clear day", "晴朗的一天", "วันที่อากาศดี", "ясный день", "يوم صافٍ", "साफ़ दिन", "🙂 → 🙃"]
OPENS_THINKING = SHORT.replace("'a:' if", "'a:<think>\\n' if")


def _reasoned(text):
    row = chat("cat", "sat")
    row["messages"][1]["reasoning_content"] = text
    return row


@pytest.mark.parametrize("text", TEXTS)
def test_reasoning_that_the_template_drops_is_refused(text):
    with pytest.raises(InvalidConversationError, match=r"leaves out the reasoning.*on_lost_text: train"):
        encode(_reasoned(text))
    assert encode(_reasoned(text), on_lost_text="train")[1].shortfalls == {Shortfall.LEFT_OUT}


def test_reasoning_that_is_not_trained_may_be_dropped():
    earlier = [each | {"weight": 0} for each in _reasoned("hmm")["messages"]]
    assert not encode({"messages": earlier + chat("dog", "ran")["messages"]})[1].shortfalls


@pytest.mark.parametrize("text", TEXTS)
def test_text_that_the_template_escapes_is_not_lost(text):
    escaping = SHORT.replace("m.content", "m.content | tojson(ensure_ascii=True)")
    assert not encode(chat(f'"{text}"\n{text}', text), escaping)[1].shortfalls


@pytest.mark.parametrize("text", ["", *TEXTS])
def test_a_tag_that_the_generation_prompt_opens_is_closed_after_the_reasoning(text):
    assert marked(_reasoned(text), OPENS_THINKING) == [f"u:cat<|im_end|>a:<think>\n[{text}\n</think>\n\nsat<|im_end|>]"]


@pytest.mark.parametrize(
    ("plain", "punctuated"),
    [("clear day", "“Clear day”."), ("ясный день", "«Ясный день»"), ("يوم صاف", "يوم، صاف؟"), ("साफ़ दिन", "साफ़ दिन।"),
     ("晴天", "「晴天」。"), ("café strasse", "Cafe\u0301 Straße")],
)  # fmt: skip
def test_overlap_ignores_the_punctuation_and_case_of_every_script(plain, punctuated):
    assert exact_and_f1([plain], [[punctuated]]) == {"exact": 100, "f1": 100}
    assert [reply_scores([plain], [punctuated])[name] for name in ("f1", "rougeL")] == [100, 100]


@pytest.mark.parametrize(
    ("prediction", "reference"), [("दिन साफ़", "दान साफ़"), ("мой день", "мои день"), ("كتب يوم", "كتاب يوم")]
)
def test_a_word_with_another_letter_or_mark_is_another_word(prediction, reference):
    assert reply_scores([prediction], [reference])["f1"] == exact_and_f1([prediction], [[reference]])["f1"] == 50


@pytest.mark.parametrize("end", [". ", "। ", "\u06d4 ", "؟ ", "。"])
def test_sentences_are_found_in_every_script(end):
    assert rouge([f"a b{end}c d"], [f"c d{end}a b"], ["rougeL", "rougeLsum"]) == {"rougeL": 50, "rougeLsum": 100}


@pytest.mark.parametrize(
    ("prediction", "reference", "score"),
    [
        ("154", "Ту-154", 100),  # noqa: RUF001
        ("3", "气温是-3度", 0),
        ("1207.5", "١٬٢٠٧٫٥", 100),  # noqa: RUF001
        ("0.5", "१/२ लीटर", 100),
        ("100000", "1,00,000 रुपये मिलेंगे", 100),
        ("12", "๑๒ ตารางเมตร", 100),
        ("3", "他在1066年率领军队渡过海峡并且获胜了。", None),
    ],
)
def test_numbers_are_matched_in_every_script(prediction, reference, score):
    assert reply_scores([prediction], [reference]).get("number_match") == score


def test_a_reply_that_the_tokenizer_does_not_know_is_refused_and_a_prompt_is_named(config, tmp_path):
    rows = [{"prompt": prompt, "response": reply} for prompt, reply in [("cat", "red"), ("☃", "red"), ("cat", "แมว")]]
    changes = {"task": "text-to-text", "model.pretrained_model_name_or_path": make_pretrained(tmp_path / "t5", "t5")}
    config = changed(config, changes | {"train_loader.dataset.path": write_jsonl(tmp_path / "rows.jsonl", rows)})
    assert [each["line"] for each in llmfoundry.validate(config)["errors"]] == [3]
    warnings = llmfoundry.validate(changed(config, {"train_loader.dataset.on_lost_text": "train"}))["warnings"]
    assert [each["line"] for each in warnings if each["type"] == "unknown_tokens"] == [2]
