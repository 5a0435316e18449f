# Teaches a small chat model to turn a support message into a JSON ticket, in a few minutes on a laptop.
# A language model wrote and labelled tickets.jsonl. For your own data, change path and system_prompt.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
  peft_config: {r: 16, lora_alpha: 32}  # LoRA; leave it out to train every weight

train_loader:
  dataset:
    path: tickets.jsonl  # or a csv, xlsx or parquet file, a folder or a glob
    # columns: {prompt: question, response: answer}  # if your columns have other names
    system_prompt: Turn the customer's message into a support ticket.
    holdout: 0.1  # this fraction of the rows is not trained on; `llmfoundry eval` compares base and tuned model on it

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}  # this learning rate suits LoRA on a small model; leave it out if you train every weight

save_folder: runs/first
