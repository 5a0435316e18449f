"""The scripts that a user would write with the usual libraries, in place of each of our commands.

They keep the libraries' defaults, except that nothing is computed twice to save memory.
"""

import importlib
import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from benchmarks.contenders import Job, marked_tokenizer

Row = dict[str, Any]

# TRL's module and trainer for each objective, and the settings that select its loss.
_TRAINERS: dict[str, tuple[str, str, Row]] = {
    "sft": ("trl", "SFT", {"assistant_only_loss": True}),
    "dpo": ("trl", "DPO", {}),
    "kto": ("trl", "KTO", {}),
    "orpo": ("trl.experimental.orpo", "ORPO", {}),
    "simpo": ("trl.experimental.cpo", "CPO", {"loss_type": "simpo", "cpo_alpha": 0.0}),
    "distill": ("trl.experimental.gkd", "GKD", {"lmbda": 0.0, "beta": 0.0}),
    "grpo": ("trl", "GRPO", {}),
}
_TASKS: dict[str, tuple[str, str, Row]] = {
    "text-classification": ("SequenceClassification", "WithPadding", {"num_labels": 3}),
    "multi-label-classification": ("SequenceClassification", "WithPadding", {"num_labels": 4}),
    "token-classification": ("TokenClassification", "ForTokenClassification", {"num_labels": 2}),
    "question-answering": ("QuestionAnswering", "WithPadding", {}),
    "translation": ("Seq2SeqLM", "ForSeq2Seq", {}),
    "summarization": ("Seq2SeqLM", "ForSeq2Seq", {}),
}
_BF16 = Job(Path(), precision="auto").is_bf16
_DTYPE = torch.bfloat16 if _BF16 else torch.float32


def train_with_trl(model: str, objective: Row, file: Path, batch_size: int, out: Path) -> None:
    import datasets

    module, name, settings = _TRAINERS[objective["name"]]
    trainer, config = (getattr(importlib.import_module(module), name + kind) for kind in ("Trainer", "Config"))
    others: Row = {"teacher_model": _causal(objective["teacher"])} if name == "GKD" else {}
    # KTO needs several rows at a time, and GRPO is fastest with a whole group.
    size = {"KTO": 2, "GRPO": 8}.get(name, 1)
    if name == "GRPO":
        others, batch_size = {"reward_funcs": varied_reward}, batch_size * size
        settings = {"max_completion_length": objective["max_completion_length"]}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch_size // size}
    trainer(
        _causal(model),
        args=config(out, gradient_checkpointing=False, **_settings(), **settings),
        train_dataset=datasets.Dataset.from_list(_rows(file)),
        processing_class=marked_tokenizer(model),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        **others,
    ).train()


def varied_reward(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """Differs within every group, so that no group's backward pass is skipped."""
    return [float(number % 2) for number in range(len(completion_ids))]


def train_with_trainer(model: str, task: str, file: Path, batch_size: int, out: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    head, collator, options = _TASKS[task]
    transformers.Trainer(
        getattr(transformers, f"AutoModelFor{head}").from_pretrained(model, **options),
        transformers.TrainingArguments(str(out), per_device_train_batch_size=batch_size, **_settings()),
        getattr(transformers, f"DataCollator{collator}")(tokenizer),
        [_encoded(row, tokenizer) for row in _rows(file)],
        processing_class=tokenizer,
    ).train()


def _encoded(row: Row, tokenizer: Any) -> Any:
    match row:
        case {"text": text, "label": label}:
            return tokenizer(text) | {"labels": "abc".index(label)}
        case {"text": text, "labels": labels}:
            return tokenizer(text) | {"labels": [float(each in labels) for each in "abcd"]}
        case {"tokens": words, "tags": tags}:
            ids = tokenizer(words, is_split_into_words=True)
            return ids | {"labels": [-100 if word is None else int(tags[word] != "O") for word in ids.word_ids()]}
        case {"question": question, "context": context, "answers": {"text": [text], "answer_start": [start]}}:
            ids = tokenizer(question, context)
            first, last = (ids.char_to_token(each, sequence_index=1) or 0 for each in (start, start + len(text) - 1))
            return ids | {"start_positions": first, "end_positions": last}
        case {"en": source, "de": target}:
            return tokenizer(f"translate English to German: {source}", text_target=target)
    return tokenizer(f"summarize: {row['document']}", text_target=row["summary"])


def tokenize(model: str, file: Path, rows: int | None = None) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.apply_chat_template([row["messages"] for row in _rows(file)[:rows]])


def read(file: Path) -> None:
    import datasets

    datasets.Dataset.from_list(_rows(file))


def shuffle_into_files(file: Path, out: Path) -> None:
    import datasets

    rows = datasets.Dataset.from_json(str(file), cache_dir=str(out / "cache")).shuffle(seed=42)
    for number in range(32):
        rows.shard(32, number).to_json(out / f"{number}.jsonl")


def generate(model: str, run: Path, file: Path, new_tokens: int) -> None:
    _replies(_adapted(model, run), marked_tokenizer(model), _rows(file), new_tokens)


def evaluate(model: str, run: Path, file: Path, new_tokens: int) -> None:
    """The loss and the replies of the tuned model, and then of its base."""
    adapted, tokenizer, rows = _adapted(model, run), marked_tokenizer(model), _rows(file)

    @torch.no_grad()
    def score() -> None:
        for row in rows:
            chat = tokenizer.apply_chat_template(
                row["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
            )
            adapted(input_ids=chat.input_ids, labels=chat.input_ids.where(chat.assistant_masks.bool(), -100))
        _replies(adapted, tokenizer, rows, new_tokens)

    score()
    with adapted.disable_adapter():
        score()


def train_on_images(model: str, file: Path, batch_size: int, out: Path) -> None:
    import datasets
    import trl

    settings = {"per_device_train_batch_size": batch_size, "gradient_checkpointing": False, "max_length": None}
    trl.SFTTrainer(
        _with_tower(model),
        args=trl.SFTConfig(out, **_settings(), **settings),
        train_dataset=datasets.Dataset.from_list(_rows(file)),
        processing_class=_processor(model),
        peft_config=peft.LoraConfig(r=16, target_modules=r".*text_model.*_proj"),
    ).train()


def generate_on_images(model: str, run: Path, file: Path, new_tokens: int) -> None:
    adapted = peft.PeftModel.from_pretrained(_with_tower(model), run / "final")
    _answers(adapted, _processor(model), _rows(file), new_tokens)


def evaluate_on_images(model: str, run: Path, file: Path, new_tokens: int) -> None:
    adapted, processor = peft.PeftModel.from_pretrained(_with_tower(model), run / "final"), _processor(model)

    @torch.no_grad()
    def score() -> None:
        for row in _rows(file):
            chat = processor.apply_chat_template(_with_image(row), tokenize=True, return_dict=True, return_tensors="pt")
            adapted(**chat.to(_DTYPE), labels=chat.input_ids)
        _answers(adapted, processor, _rows(file), new_tokens)

    score()
    with adapted.disable_adapter():
        score()


def predict(run: Path, file: Path) -> None:
    classify = transformers.pipeline("text-classification", str(run / "final"), dtype=_DTYPE)
    classify([row["text"] for row in _rows(file)], batch_size=64)


def translate(run: Path, file: Path) -> None:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(run / "final", dtype=_DTYPE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")
    lines = [f"translate English to German: {line}" for line in file.read_text().splitlines()]
    for start in range(0, len(lines), 32):
        batch = tokenizer(lines[start : start + 32], padding=True, return_tensors="pt")
        tokenizer.batch_decode(model.generate(**batch, num_beams=5, max_new_tokens=128))


def merge(model: str, run: Path, out: Path) -> None:
    _adapted(model, run).merge_and_unload().save_pretrained(out)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(out)


def _settings() -> Row:
    """One epoch, whose checkpoint has the model and the optimizer."""
    return {"num_train_epochs": 1, "use_cpu": True, "bf16": _BF16, "disable_tqdm": True}


def _causal(model: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=_DTYPE)


def _adapted(model: str, run: Path) -> Any:
    return peft.PeftModel.from_pretrained(_causal(model), run / "final")


def _replies(model: Any, tokenizer: Any, rows: list[Row], new_tokens: int) -> None:
    tokenizer.padding_side = "left"
    for start in range(0, len(rows), 16):
        chats = [row["messages"][:-1] for row in rows[start : start + 16]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokenizer.batch_decode(model.generate(**batch, max_new_tokens=new_tokens, do_sample=False))


def _with_tower(model: str) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=_DTYPE)


def _processor(model: str) -> Any:
    return transformers.AutoProcessor.from_pretrained(model, do_image_splitting=False)


def _with_image(row: Row) -> list[Row]:
    messages = (*row["prompt"], *row["completion"])
    question, answer = (each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages)
    question["content"].insert(0, {"type": "image", "path": row["images"][0]})
    return [question, answer]


def _answers(model: Any, processor: Any, rows: list[Row], new_tokens: int) -> None:
    processor.tokenizer.padding_side = "left"
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for start in range(0, len(rows), 16):
        chats = [_with_image(row)[:1] for row in rows[start : start + 16]]
        batch = processor.apply_chat_template(chats, **options, processor_kwargs={"padding": True})
        processor.batch_decode(model.generate(**batch.to(_DTYPE), max_new_tokens=new_tokens, do_sample=False))


def _rows(file: Path) -> list[Row]:
    return [*map(json.loads, file.read_bytes().splitlines())]
