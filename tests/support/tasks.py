"""Tiny encoders and encoder-decoders, and for each task rows with a rule that they can learn."""

import random

import tokenizers
import torch
import transformers

from llmfoundry.scoring.built_in import OF_TEXTS
from llmfoundry.tasks.metrics import mean_scores
from support.models import WORDS

ANIMALS, COLOURS = ("cat", "dog", "bird"), ("red", "blue")
_FILLERS = [word for word in WORDS if word not in (*ANIMALS, *COLOURS)]
_NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "intermediate_size": 64},
    "distilbert": {
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "seq_classif_dropout": 0.0,
        "qa_dropout": 0.0,
        "hidden_dim": 64,
    },
    "t5": {"dropout_rate": 0.0, "d_kv": 16, "d_ff": 64, "decoder_start_token_id": 0, "num_decoder_layers": 1},
}
_LIKE_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
_LIKE_BART = {"dropout": 0.0, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "decoder_layers": 2, "init_std": 0.1}
_LIKE_BART |= {"decoder_attention_heads": 2, "decoder_start_token_id": 1, "eos_token_id": 1, "forced_eos_token_id": 1}
_NO_DROPOUT |= dict.fromkeys(("camembert", "electra", "roberta", "xlm-roberta"), _NO_DROPOUT["bert"])
_NO_DROPOUT |= dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LIKE_LLAMA)
_NO_DROPOUT |= dict.fromkeys(("bart", "marian", "mbart", "pegasus"), _LIKE_BART)
_NO_DROPOUT["mt5"] = _NO_DROPOUT["t5"]
_NO_DROPOUT["modernbert"] = {"intermediate_size": 64, "local_attention": 4} | dict.fromkeys(
    ("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1
)


def make_word_tokenizer(model_type):
    """Each of WORDS is a token, and with an s after it two."""
    names = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", *WORDS, "##s"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({n: i for i, n in enumerate(names)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Whitespace(), tokenizers.decoders.WordPiece()
    start = "" if model_type == "t5" else "[CLS] "
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        f"{start}$A [SEP]", f"{start}$A [SEP] $B:1 [SEP]:1", [("[SEP]", 1), ("[CLS]", 3)]
    )
    inputs = ["input_ids", "attention_mask"]
    if model_type == "bert":
        inputs.insert(1, "token_type_ids")
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]"}
    special["eos_token" if model_type == "t5" else "sep_token"] = "[SEP]"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **special)


def make_pretrained(folder, model_type="bert", auto_class=None, **settings):
    """Without a head, unless `auto_class` has one."""
    is_seq2seq = transformers.AutoConfig.for_model(model_type).is_encoder_decoder
    tokenizer = make_word_tokenizer("t5" if is_seq2seq else model_type)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer) + 2}
    own = {"eos_token_id": 1} if "t5" in model_type else {"max_position_embeddings": 64, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        model_type, **{**shape, **own, **_NO_DROPOUT[model_type], "pad_token_id": 0, **settings}
    )
    torch.manual_seed(0)
    usual = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModel
    (auto_class or usual).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_task_rows(count, seed=0):
    """Each has the columns of every task. What is to be found is the animal, and the colour if there is one."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        animal, colours = ANIMALS[number % 3], rng.sample(COLOURS, rng.randint(0, 1))
        before, after = (rng.choices(_FILLERS, k=rng.randint(1, most)) for most in (14, 3))
        words = [*before, *colours, animal + "s" * (number % 2), *after]
        found, text = words[len(before) : -len(after)], " ".join(words)
        tags = ["O"] * len(before) + ["B-pet", "I-pet"][: len(found)] + ["O"] * len(after)
        answers = {"text": [found[-1]], "answer_start": [text.index(found[-1])]}
        rows.append(
            {"text": text, "label": animal, "labels": [animal, *colours], "tokens": words, "tags": tags}
            | {"question": "the", "context": text, "answers": answers, "document": text, "summary": animal}
            | {"source": text, "target": f"the {animal} sat on the mat"}
        )
    return rows


def reply_scores(predictions, references):
    """The figures of texts, as an evaluation reports them."""
    rows = zip(*(scorer(predictions, references) for scorer in OF_TEXTS.values()), strict=True)
    return {
        name: 100 * mean for name, mean in mean_scores(dict(zip(OF_TEXTS, row, strict=True)) for row in rows).items()
    }
