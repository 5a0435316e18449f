precision: fp32
ledger: true
save_num_checkpoints_to_keep: 1
model:
  pretrained_model_name_or_path: models/llama
  peft_config:
    r: 2
    lora_alpha: 8
    target_modules:
    - q_proj
    - v_proj
    - down_proj
    rank_pattern:
      down_proj: 3
    use_rslora: true
tokenizer:
  chat_template_kwargs:
    enable_thinking: false
train_loader:
  dataset:
    path: data/mixed.jsonl
    holdout: 0.3
    system_prompt: the blue bird
global_train_batch_size: 6
max_duration: 2ep
optimizer:
  lr: 0.01
eval_interval: 2ba
keep_best: true
early_stopping_patience: 4
loggers:
  tensorboard:
    log_dir: tensorboard
save_folder: stopped/lora
