# A mixture of experts: LoRA on gpt-oss 20B, on one GPU of 80 GB. Its MXFP4 experts are dequantized as they load, so the
# frozen weights take 42 GB in bf16. Each expert has an adapter of its own, so the rank is lower than usual.
#   composer -n 1 train.py yamls/models/moe.yaml train_loader.dataset.path=chats.jsonl
model:
  pretrained_model_name_or_path: openai/gpt-oss-20b
  peft_config: {r: 8, lora_alpha: 16}

train_loader:
  dataset:
    path: ../../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 32
optimizer: {lr: 2.0e-4}

save_folder: runs/moe
autoresume: true
