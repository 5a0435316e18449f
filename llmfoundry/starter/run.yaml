# Teaches a small chat model to turn a support message into a JSON ticket, in a few minutes on a laptop.
# A language model wrote and labelled tickets.jsonl. For your own data, change path and system_prompt.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
  peft_config: {r: 16, lora_alpha: 32}  # LoRA; leave it out to train every weight

train_loader:
  dataset:
    path: tickets.jsonl  # or a csv, xlsx or parquet file, a folder or a glob
    # columns: {prompt: question, response: answer}  # if yours have other names
    system_prompt: Turn the customer's message into a support ticket.
    holdout: 0.1  # never trained on; `llmfoundry eval` compares the base and the tuned model on these rows

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}  # for LoRA on a small model; to train every weight, leave it out

save_folder: runs/first
