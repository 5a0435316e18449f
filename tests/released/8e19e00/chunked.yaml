precision: fp32
ledger: true
save_num_checkpoints_to_keep: 1
model:
  pretrained_model_name_or_path: models/llama
train_loader:
  name: chunked
  dataset:
    root_dir: chunks
    sources:
      web: 2
      talk: 1
    add_bos: false
max_seq_len: 64
global_train_batch_size: 4
max_duration: 8ba
optimizer:
  lr: 0.003
eval_interval: 4ba
save_folder: stopped/chunked
