precision: fp32
ledger: true
save_num_checkpoints_to_keep: 1
task: text-classification
model:
  pretrained_model_name_or_path: models/bert
train_loader:
  dataset:
    path: data/rows.jsonl
    columns:
      text_pair: question
    carve:
      validation: 0.2
      test: 0.2
global_train_batch_size: 5
max_duration: 3ep
optimizer:
  lr: 0.003
eval_interval: 2ba
save_folder: stopped/classifier
