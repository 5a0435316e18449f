# Labels a support message with its topic, and also as urgent if it is.
#   composer train.py yamls/tasks/multi-label.yaml
task: multi-label-classification
model: {pretrained_model_name_or_path: distilbert/distilbert-base-uncased}

train_loader:
  dataset:
    path: ../../examples/tickets-labelled.jsonl
    carve: {validation: 0.1, test: 0.1}

max_duration: 8ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-4}

save_folder: runs/multi-label
save_overwrite: true
