# Tags the order number among the words of a support message.
#   composer train.py yamls/tasks/entities.yaml
task: token-classification
model: {pretrained_model_name_or_path: distilbert/distilbert-base-uncased}

train_loader:
  dataset:
    path: ../../examples/tickets-labelled.jsonl
    carve: {validation: 0.1, test: 0.1}

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-4}

save_folder: runs/entities
save_overwrite: true
