# Teaches a small chat model to prefer the right JSON ticket to a wrong one or a chatty reply, in a few minutes on a laptop.
# A language model wrote and labelled the tickets in pairs.jsonl. For your own data, change path and system_prompt.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
  peft_config: {r: 16, lora_alpha: 32}  # LoRA; DPO's reference model then shares the base weights

objective:
  name: dpo
  beta: 0.1
  # Adds the supervised loss on the chosen reply, since this model has never written a ticket.
  # Leave it out for a model that has been finetuned already.
  sft_weight: 1.0

train_loader:
  dataset:
    path: pairs.jsonl  # rows of prompt, chosen and rejected
    system_prompt: Turn the customer's message into a support ticket.
    holdout: 0.1  # this fraction of the rows is not trained on; `llmfoundry eval` compares base and tuned model on it

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}  # for a short run of a small model; the default, 1e-5, suits a large one

save_folder: runs/dpo
