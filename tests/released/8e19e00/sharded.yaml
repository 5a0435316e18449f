precision: fp32
ledger: true
save_num_checkpoints_to_keep: 1
model:
  pretrained_model_name_or_path: models/llama
  config_overrides:
    rms_norm_eps: 1.0e-05
train_loader:
  name: finetuning
  drop_last: true
  dataset:
    parts:
    - path: data/chats.jsonl
      target_prompts: all
      target_responses: all
    - path: data/rows.jsonl
      columns:
        prompt: text
        response: target
eval_loader:
- label: chats
  dataset:
    path: data/validation.jsonl
max_seq_len: 48
global_train_batch_size: 7
max_duration: 8ba
optimizer:
  name: decoupled_adamw
  lr: 0.003
  weight_decay: 0.0001
  betas:
  - 0.9
  - 0.95
scheduler:
  name: cosine_with_warmup
  t_warmup: 2ba
algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 0.5
eval_interval: 4ba
fsdp_config:
  sharding_strategy: FULL_SHARD
seed: 5
save_folder: stopped/sharded
