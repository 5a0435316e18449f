"""Tiny random models that read pictures, saved as they are published, and plain transformers as their reference.

The fixture `vision_model("qwen3_vl")` gives the folder of any of `VISION_MODELS`.
"""

# ruff: noqa: C408 - keywords are easier to read than quoted keys

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from support.families import _SMALL, _SMALL_TOWER, GEMMA4, MROPE, _small, tiny_config
from support.models import WORDS, make_tokenizer

FAMILIES = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_causal", "mistral3"]
"""One of each kind. In `gemma4` a picture's tokens see each other in the sliding layers, and in `gemma4_causal` not."""

VISION_MODELS = [*FAMILIES, "smolvlm", "qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "llava"]
"""`llava` stands for the types that take the padded path."""

_VOCABULARY = 384
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA4_TOKENS = dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>", video_token="<|video|>")
# For each processor: its tokens, the first of which features replace, and what the template writes for a picture.
_TOKENS = {
    "idefics3": (["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES], "<image>"),
    "qwen": (_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma3": (dict(image_token="<image_soft_token>", boi_token="<boi>", eoi_token="<eoi>"), "<boi>"),
    "gemma4": (
        dict(**_GEMMA4_TOKENS, audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>"),
        "<|image|>",
    ),
    "mistral3": (["[IMG]", "[IMG_BREAK]", "[IMG_END]"], "[IMG]"),
    "llava": (["<image>"], "<image>\n"),
}


def template_writing(picture):
    """ChatML for contents that are strings or lists of parts."""
    return (
        "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
        "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
        f"{{% if part['type'] == 'image' %}}{{{{ {json.dumps(picture)} }}}}"
        "{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )


def picture(seed, size=(24, 16)):
    """Blocks of random colours. `size` is the width and the height."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize(size, PIL.Image.Resampling.NEAREST)


def save_picture(folder, seed, size=(24, 16)):
    file = Path(folder) / f"picture-{seed}-{size[0]}x{size[1]}.png"
    picture(seed, size).save(file)
    return str(file)


def image_chat(images, question="the cat sat", answer="red mat"):
    """A row in TRL's shape, with its pictures before the question. They are paths or Pillow images."""
    asked = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    messages = [
        {"role": "user", "content": asked},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]
    return {"messages": messages, **({"images": list(images)} if images else {})}


def make_image_chats(folder):
    """Six rows: two pictures of one size with one question, a second question, another size, two pictures, and none."""
    first, second, tall = save_picture(folder, 0), save_picture(folder, 1), save_picture(folder, 2, (16, 40))
    shown = [[first], [second], [first], [tall], [second, tall], []]
    questions = ["the cat sat", "the cat sat", "a dog ran", "a bird flew", "the log", "Hello world"]
    return [
        image_chat(images, question, " ".join(WORDS[number : 2 * number + 2]))
        for number, (images, question) in enumerate(zip(shown, questions, strict=True))
    ]


def save_vision_model(folder, name, **text_changes):
    """`text_changes` go to the text model's config."""
    pytest.importorskip("transformers", "5.27", "Older processors need torchvision.")
    tokens, written = _TOKENS[_kind_of(name)]
    tokenizer = make_tokenizer(template_writing(written))
    if isinstance(tokens, dict):
        named = dict(eos_token="<eos>", bos_token="<bos>", pad_token="<bos>", extra_special_tokens=tokens)
        backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)
    else:
        tokenizer.add_tokens(tokens, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(list(tokens.values() if isinstance(tokens, dict) else tokens))
    config, files = _described(name, ids, {"vocab_size": _VOCABULARY, **text_changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight_name, weight in model.named_parameters():
        # Gemma 3's projector starts at zero, and the towers' usual weights would hardly move the loss.
        is_text = "language_model" in weight_name or "text_model" in weight_name
        weight.data += (0.05 if is_text else 0.5 if "input_proj" in weight_name else 0.1) * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for file, settings in files.items():
        (Path(folder) / file).write_text(json.dumps(settings))
    return str(folder)


def stock_processor(folder, **kwargs):
    """What `AutoProcessor` gives, without the parts for video and sound that would need torchvision."""
    name = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("processor_class")
    name = name or json.loads((Path(folder) / "preprocessor_config.json").read_text())["processor_class"]
    kind = _pixtral() if name == "PixtralProcessor" else getattr(transformers, name)
    others = [each for each in kind.get_attributes() if each not in ("image_processor", "tokenizer")]
    lenient = type(name, (kind,), {"check_argument_for_proper_class": lambda self, name, part: None})
    with mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str):
        processor = lenient.from_pretrained(folder, backend="pil", **dict.fromkeys(others, False), **kwargs)
    vars(processor).update(dict.fromkeys(others))
    return processor


def stock_batch(processor, row):
    """The inputs of one row of `image_chat`, with `labels` on its last reply up to the token that ends it."""
    images = [PIL.Image.open(each) if isinstance(each, str) else each for each in row.get("images", ())]

    def encoded(messages, **options):
        template = {"chat_template": processor.chat_template, "tokenize": False, **options}
        text = processor.tokenizer.apply_chat_template(messages, **template).removesuffix("" if options else "\n")
        return dict(processor(text=[text], images=images or None, add_special_tokens=False, return_tensors="pt"))

    inputs = encoded(row["messages"])
    inputs["labels"] = inputs["input_ids"].clone()
    inputs["labels"][:, : encoded(row["messages"][:-1], add_generation_prompt=True)["input_ids"].shape[1]] = -100
    return inputs


def stock_image_loss(model, processor, rows):
    """The mean loss of the rows' labelled tokens, with each row run alone."""
    total, count = 0.0, 0
    for row in rows:
        inputs = stock_batch(processor, row)
        labels = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1].float()
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += int((labels >= 0).sum())
    return total / count


def _pixtral():
    """Its module imports a function from a module that needs torchvision, and Pillow's module has the same one."""
    package = "transformers.models.pixtral"
    twin = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", twin)
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def _kind_of(name):
    return "qwen" if name.startswith("qwen") else {"smolvlm": "idefics3", "gemma4_causal": "gemma4"}.get(name, name)


def _tower(model_type, **settings):
    return _small(transformers.CONFIG_MAPPING[model_type], _SMALL_TOWER, settings)


def _described(name, ids, text):
    """Returns the config and the processor's files. A picture of 24 x 16 gets 4 to 20 tokens, and Gemma 4's 60."""
    kind = _kind_of(name)
    whole, image = {}, {}
    if kind == "idefics3":
        parts = dict(text_config=tiny_config("llama", **text), vision_config=_tower(f"{name}_vision", image_size=16))
        parts |= dict(image_token_id=ids[0], scale_factor=2, pad_token_id=1)
        title = "SmolVLM" if name == "smolvlm" else "Idefics3"
        whole = dict(processor_class=f"{title}Processor", image_seq_len=4)
        image = dict(image_processor_type=f"{title}ImageProcessor", size={"longest_edge": 32})
        image |= dict(max_image_size={"longest_edge": 16})
    elif kind == "qwen":
        parts = _qwen_parts(name, text)
        names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
        parts |= dict(zip(names, ids, strict=True))
        title = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(name, "Qwen3VL")
        image = dict(
            processor_class=f"{title}Processor", image_processor_type="Qwen2VLImageProcessorFast", patch_size=4
        )
        size = {"size": {"shortest_edge": 128, "longest_edge": 2**24}}
        image |= size if title == "Qwen3VL" else dict(min_pixels=128, max_pixels=12845056)
    elif kind == "gemma3":
        parts = dict(text_config=tiny_config("gemma3_text", **{"final_logit_softcapping": None, **text}))
        parts |= dict(vision_config=_tower("siglip_vision_model", image_size=24, vision_use_head=False))
        parts |= dict(mm_tokens_per_image=9, image_token_index=ids[0], boi_token_index=ids[1], eoi_token_index=ids[2])
        whole = dict(processor_class="Gemma3Processor", image_seq_length=9)
        image = dict(
            image_processor_type="Gemma3ImageProcessor", size={"height": 24, "width": 24}, do_pan_and_scan=None
        )
    elif kind == "gemma4":
        sight = {"use_bidirectional_attention": "vision"} if name == "gemma4" else {}
        text = {**GEMMA4, **sight, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": _VOCABULARY, **text}
        parts = dict(text_config=_small(transformers.Gemma4TextConfig, _SMALL, text), audio_config=None)
        parts |= dict(
            vision_config=_tower("gemma4_vision", patch_size=2, pooling_kernel_size=2, position_embedding_size=288)
        )
        names = "image_token_id", "boi_token_id", "eoi_token_id", "video_token_id", "audio_token_id", "boa_token_id"
        parts |= dict(zip([*names, "eoa_token_index"], ids, strict=True))
        nested = dict(image_processor_type="Gemma4ImageProcessor", patch_size=2, pooling_kernel_size=2)
        whole = dict(processor_class="Gemma4Processor", image_processor=nested | dict(max_soft_tokens=70))
        whole |= dict(video_processor=dict(video_processor_type="Gemma4VideoProcessor"))
    elif kind == "mistral3":
        parts = dict(text_config=tiny_config("ministral3", **text), vision_config=_tower("pixtral", image_size=1540))
        parts |= dict(image_token_index=ids[0], tie_word_embeddings=False)
        whole = dict(processor_class="PixtralProcessor", patch_size=4, spatial_merge_size=2)
        image = dict(image_processor_type="PixtralImageProcessorFast", patch_size=4, size={"longest_edge": 1540})
    else:
        parts = dict(text_config=tiny_config("llama", **text), vision_config=_tower("clip_vision_model"))
        parts |= dict(image_token_index=ids[0], image_seq_length=4, vision_feature_layer=-1)
        whole = dict(processor_class="LlavaProcessor", patch_size=4, num_additional_image_tokens=1)
        whole |= dict(vision_feature_select_strategy="default")
        image = dict(image_processor_type="CLIPImageProcessor", size={"shortest_edge": 8})
        image |= dict(crop_size={"height": 8, "width": 8})
    files = {"processor_config.json": whole, "preprocessor_config.json": image}
    config = transformers.CONFIG_MAPPING[name.removesuffix("_causal")](**parts)
    return config, {file: settings for file, settings in files.items() if settings}


def _qwen_parts(name, text):
    if name.startswith("qwen3_5"):
        return dict(text_config=tiny_config(f"{name}_text", **text), vision_config=_tower(f"{name}_vision"))
    if name.startswith("qwen3_vl"):
        # DeepStack adds features after each of the first two layers, and a third layer reads the last of them.
        text = {"rope_parameters": dict(MROPE), "num_hidden_layers": 3, **text}
        tower = dict(depth=2, num_hidden_layers=2, deepstack_visual_indexes=[0, 1])
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        text = {"rope_parameters": rope, **text}
        windows = dict(depth=2, num_hidden_layers=2, window_size=16, fullatt_block_indexes=[1])
        tower = dict(embed_dim=16, hidden_size=32) if name == "qwen2_vl" else windows
    kinds = transformers.CONFIG_MAPPING
    return dict(
        text_config=_small(kinds[f"{name}_text"], _SMALL, text), vision_config=_tower(f"{name}_vision", **tower)
    )
