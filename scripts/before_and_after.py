"""Answers one message with a LoRA run's base model and then with its adapter, using only transformers and peft.

python scripts/before_and_after.py runs/ift "My parcel is late."
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import transformers
import yaml


def answer(model: Any, tokenizer: Any, messages: list[dict[str, str]]) -> str:
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("message")
    arguments = parser.parse_args()

    config = yaml.safe_load((arguments.run / "config.yaml").read_text(encoding="utf-8"))
    system = config["train_loader"]["dataset"].get("system_prompt")
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": arguments.message})

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.run / "final")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(arguments.run / "final", dtype="float32")
    # peft does not read these from an adapter's folder, and they hold the token that ends a reply.
    model.generation_config = transformers.GenerationConfig.from_pretrained(arguments.run / "final")
    print(f"\nMessage: {arguments.message}")
    with model.disable_adapter():
        print(f"\nBefore:  {answer(model, tokenizer, messages)}")
    print(f"\nAfter:   {answer(model, tokenizer, messages)}")


if __name__ == "__main__":
    main()
