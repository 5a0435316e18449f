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
src_vocab: data/src.vocab
tgt_vocab: data/tgt.vocab
src_vocab_size: 96
tgt_vocab_size: 96
transforms:
- sentencepiece
- filtertoolong
transforms_configs:
  sentencepiece:
    src_subword_model: data/src.model
    tgt_subword_model: data/tgt.model
seed: 3
model:
  layers: 1
  hidden_size: 12
  heads: 2
  transformer_ff: 13
  share_decoder_embeddings: true
training:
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
  normalization: tokens
  optim: adamw
  decay_method: noam
  learning_rate: 0.2
  warmup_steps: 4
  dropout:
  - 0.0
  attention_dropout:
  - 0.0
  label_smoothing: 0.1
  average_decay: 0.01
  average_every: 2
  param_init_method: xavier_uniform
  model_path: stopped/eole
ledger: true
