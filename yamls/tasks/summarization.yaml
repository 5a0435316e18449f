# Summarizes a support message in one line.
#   composer train.py yamls/tasks/summarization.yaml
task: summarization
model: {pretrained_model_name_or_path: google-t5/t5-small}

train_loader:
  dataset:
    path: ../../examples/tickets-labelled.jsonl
    columns: {document: text}
    carve: {validation: 0.1, test: 0.1}

max_duration: 4ep
global_train_batch_size: 8
optimizer: {lr: 5.0e-4}

save_folder: runs/summarization
save_overwrite: true
