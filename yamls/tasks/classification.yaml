# Classifies a support message by its topic.
#   composer train.py yamls/tasks/classification.yaml
task: text-classification
model: {pretrained_model_name_or_path: distilbert/distilbert-base-uncased}

train_loader:
  dataset:
    path: ../../examples/tickets-labelled.jsonl
    carve: {validation: 0.1, test: 0.1}

max_duration: 4ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-4}

save_folder: runs/classification
save_overwrite: true
