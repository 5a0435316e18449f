# Teaches a small chat model to turn a support message into a JSON ticket. Runs on a laptop, and unchanged on a GPU:
#   composer train.py yamls/ift.yaml
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  peft_config: {r: 16, lora_alpha: 32}  # LoRA on all linear layers; leave it out to train every weight

train_loader:
  dataset:
    path: ../examples/tickets.jsonl  # relative to the working directory, or else to this file
    system_prompt: Turn the customer's message into a support ticket.
    holdout: 0.1

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-3}
eval_first: true

save_folder: runs/ift
save_overwrite: true
