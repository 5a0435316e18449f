# Written by llmfoundry, run folder format 1. Training from this file repeats the run.
seed: 3
src_vocab: data/src.vocab
tgt_vocab: data/tgt.vocab
src_vocab_size: 96
tgt_vocab_size: 96
data:
  news:
    path_src: data/news.src
    path_tgt: data/news.tgt
    weight: 3
  travel:
    path_src: data/travel.src
    path_tgt: data/travel.tgt
    weight: 1
  valid:
    path_src: data/valid.src
    path_tgt: data/valid.tgt
transforms:
- sentencepiece
- filtertoolong
transforms_configs:
  sentencepiece:
    src_subword_model: data/src.model
    tgt_subword_model: data/tgt.model
training:
  model_path: unbroken/eole
  train_steps: 8
  valid_steps: 4
  keep_checkpoint: 1
  batch_type: tokens
  batch_size: 200
  valid_batch_size: 200
  bucket_size: 40
  accum_count:
  - 1
  - 2
  accum_steps:
  - 0
  - 5
  optim: adamw
  learning_rate: 0.2
  decay_method: noam
  warmup_steps: 4
  normalization: tokens
  label_smoothing: 0.1
  average_decay: 0.01
  average_every: 2
  dropout:
  - 0.0
  attention_dropout:
  - 0.0
  param_init_method: xavier_uniform
model:
  layers: 1
  hidden_size: 12
  heads: 2
  transformer_ff: 13
  share_decoder_embeddings: true
fast_path: true
activation_checkpointing: auto
dist_timeout: 600.0
keep_best: false
run_name: eole
save_overwrite: false
autoresume: false
ledger: true
progress_bar: true
log_to_console: true
