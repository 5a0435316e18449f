# Trains a tiny translator from scratch on a few made-up travel notices, in a minute on a laptop:
#   llmfoundry train yamls/eole/tiny.yaml
#   llmfoundry translate runs/tiny --src examples/trains/valid.en --ref examples/trains/valid.de
data:
  notices: {path_src: ../../examples/trains/train.en, path_tgt: ../../examples/trains/train.de}
  valid: {path_src: ../../examples/trains/valid.en, path_tgt: ../../examples/trains/valid.de}

# These four files do not exist at first, so they are made from the corpus.
src_vocab: runs/tiny-pieces/en.vocab
tgt_vocab: runs/tiny-pieces/de.vocab
transforms: [sentencepiece, filtertoolong]
transforms_configs:
  sentencepiece: {src_subword_model: runs/tiny-pieces/en.model, tgt_subword_model: runs/tiny-pieces/de.model}

model: {layers: 2, hidden_size: 64, heads: 4, transformer_ff: 256}

training:
  model_path: runs/tiny
  train_steps: 400
  valid_steps: 100
  batch_type: tokens
  batch_size: 500
  normalization: tokens
  optim: adamw
  decay_method: noam
  learning_rate: 0.4
  warmup_steps: 100
  dropout: [0.1]
  label_smoothing: 0.1
  average_decay: 0.0001
  param_init_method: xavier_uniform

valid_metrics: [BLEU]
save_overwrite: true
