# Written by llmfoundry, run folder format 1. Training from this file repeats the run.
task:
  name: text-generation
  max_new_tokens: 256
  num_beams: 1
model:
  name: hf_causal_lm
  pretrained_model_name_or_path: /FIXTURES/models/llama
  pretrained: true
  ignore_mismatched_sizes: true
  config_overrides:
    rms_norm_eps: 1.0e-05
  trust_remote_code: false
  use_safetensors: true
  load_in_4bit: false
  allow_embedding_resizing: false
tokenizer:
  kwargs: {}
  chat_template_kwargs: {}
  chat_template_date: '2026-12-28'
train_loader:
  name: finetuning
  dataset:
    ignore_extra_keys: false
    apply_chat_template: false
    target_prompts: none
    target_responses: last
    on_too_long: truncate
    on_bad_rows: stop
    hf_kwargs: {}
    parts:
    - ignore_extra_keys: false
      apply_chat_template: false
      target_prompts: all
      target_responses: all
      max_seq_len: 48
      on_too_long: truncate
      on_bad_rows: stop
      path: data/chats.jsonl
      hf_kwargs: {}
    - columns:
        prompt: text
        response: target
      ignore_extra_keys: false
      apply_chat_template: false
      target_prompts: none
      target_responses: last
      max_seq_len: 48
      on_too_long: truncate
      on_bad_rows: stop
      path: data/rows.jsonl
      hf_kwargs: {}
    holdout: 0.0
    carve: {}
    shuffle: true
    shuffle_seed: 0
  drop_last: true
eval_loader:
- name: examples
  dataset:
    ignore_extra_keys: false
    apply_chat_template: true
    target_prompts: none
    target_responses: all
    max_seq_len: 48
    on_too_long: drop
    on_bad_rows: stop
    path: data/validation.jsonl
    hf_kwargs: {}
    holdout: 0.0
    carve: {}
    shuffle: true
  drop_last: false
  label: chats
max_seq_len: 48
code_paths: []
max_duration: 8ba
global_train_batch_size: 7
device_train_microbatch_size: auto
train_subset_num_batches: -1
optimizer:
  name: decoupled_adamw
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0001
  amsgrad: false
  disable_grad: []
  param_groups: []
scheduler:
  name: cosine_with_warmup
  t_warmup: 2ba
  t_max: 1dur
  alpha_f: 0.0
algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 0.5
accumulate_train_batch_on_tokens: true
seed: 5
precision: fp32
fast_path: true
activation_checkpointing: auto
compile: auto
fsdp_config:
  sharding_strategy: FULL_SHARD
  data_parallel_shard_degree: -1
  mixed_precision: DEFAULT
  cpu_offload: false
ort: false
dist_timeout: 600.0
eval_interval: 4ba
eval_first: false
eval_subset_num_batches: -1
keep_best: false
run_name: sharded
save_folder: unbroken/sharded
save_interval: 30min
save_num_checkpoints_to_keep: 1
save_overwrite: false
autoresume: false
load_weights_only: false
ledger: true
progress_bar: true
log_to_console: true
console_log_interval: 1ba
