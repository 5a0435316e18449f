# QLoRA on an 8B model on one GPU of 24 GB. The frozen weights take 6 GB. It needs: pip install '.[qlora]'
#   composer -n 1 train.py yamls/8b-qlora.yaml train_loader.dataset.path=chats.jsonl
model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B
  load_in_4bit: true
  peft_config: {r: 16, lora_alpha: 32}

train_loader:
  dataset:
    path: ../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 2.0e-4}

save_folder: runs/8b-qlora
autoresume: true
