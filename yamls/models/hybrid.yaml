# A hybrid: LoRA on Qwen3.5 9B, on one GPU of 40 GB. Three of every four layers are gated delta nets.
# transformers runs those much faster where flash-linear-attention and causal-conv1d are installed.
#   composer -n 1 train.py yamls/models/hybrid.yaml train_loader.dataset.path=chats.jsonl
model:
  pretrained_model_name_or_path: Qwen/Qwen3.5-9B
  peft_config: {r: 16, lora_alpha: 32}

train_loader:
  dataset:
    path: ../../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 2.0e-4}

save_folder: runs/hybrid
autoresume: true
