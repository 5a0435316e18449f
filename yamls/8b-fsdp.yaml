# Full finetuning of an 8B model with FSDP2. The weights, gradients and optimizer state take 131 GB in all, which is
# 16.4 GB on each of 8 GPUs.
#   composer train.py yamls/8b-fsdp.yaml train_loader.dataset.path=chats.jsonl
model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B

train_loader:
  dataset:
    path: ../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 128
optimizer: {lr: 1.0e-5}

fsdp_config:
  sharding_strategy: HYBRID_SHARD  # each node holds one copy of the model, sharded over its GPUs

save_folder: runs/8b-fsdp
autoresume: true
