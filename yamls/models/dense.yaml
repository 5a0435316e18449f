# A dense model: LoRA on Ministral 3 8B, on one GPU of 40 GB. Its vision tower stays frozen and off the GPU.
#   composer -n 1 train.py yamls/models/dense.yaml train_loader.dataset.path=chats.jsonl
model:
  pretrained_model_name_or_path: mistralai/Ministral-3-8B-Instruct-2512-BF16
  peft_config: {r: 16, lora_alpha: 32}

train_loader:
  dataset:
    path: ../../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 2.0e-4}

save_folder: runs/dense
autoresume: true
