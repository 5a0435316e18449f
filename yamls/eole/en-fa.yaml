# English to Persian with the settings of quickmt's model: 195,726,880 parameters, for one GPU.
# Put train.en, train.fa, dev.en and dev.fa in the working directory, and then:
#   llmfoundry train yamls/eole/en-fa.yaml
data:
  pairs: {path_src: train.en, path_tgt: train.fa}
  # Or use quickmt's own corpus, filtered by its scores:
  # pairs:
  #   path_src: hf://quickmt/quickmt-train.fa-en/en
  #   path_tgt: hf://quickmt/quickmt-train.fa-en/fa
  #   path_sco: hf://quickmt/quickmt-train.fa-en/sco
  valid: {path_src: dev.en, path_tgt: dev.fa}

# The vocabularies and SentencePiece models are made from the corpus if they do not exist.
src_vocab: en.eole.vocab
src_vocab_size: 20000
tgt_vocab: fa.eole.vocab
tgt_vocab_size: 20000
transforms: [sentencepiece, filtertoolong]
transforms_configs:
  sentencepiece: {src_subword_model: en.spm.model, tgt_subword_model: fa.spm.model}
  filtertoolong: {src_seq_length: 256, tgt_seq_length: 256}

# A deep encoder and a shallow decoder. The shallow decoder makes translation fast.
model:
  encoder: {layers: 8}
  decoder: {layers: 2}
  hidden_size: 1024
  heads: 8
  transformer_ff: 4096

training:
  model_path: runs/en-fa
  gpu_ranks: [0]
  compute_dtype: fp16

  train_steps: 100000
  valid_steps: 5000
  save_checkpoint_steps: 5000
  keep_checkpoint: 5

  # Up to 80,000 padded tokens a step.
  batch_type: tokens
  batch_size: 8000
  accum_count: [10]
  batch_size_multiple: 8
  bucket_size: 128000
  valid_batch_size: 4096
  normalization: tokens

  # The learning rate peaks near 1e-3.
  optim: adamw
  adam_beta2: 0.998
  decay_method: noam
  learning_rate: 2.0
  warmup_steps: 4000
  max_grad_norm: 0

  param_init_method: xavier_uniform
  dropout: [0.1]
  attention_dropout: [0.1]
  label_smoothing: 0.1
  average_decay: 0.0001

seed: 1234
valid_metrics: [BLEU]
report_every: 100
tensorboard: true
tensorboard_log_dir: tensorboard
autoresume: true
