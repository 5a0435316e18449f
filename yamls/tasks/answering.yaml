# Finds the answer to a question in a support message, or finds that it has none.
#   composer train.py yamls/tasks/answering.yaml
task: question-answering
model: {pretrained_model_name_or_path: distilbert/distilbert-base-uncased}

train_loader:
  dataset:
    path: ../../examples/tickets-labelled.jsonl
    columns: {context: text}
    carve: {validation: 0.1, test: 0.1}

max_duration: 2ep
global_train_batch_size: 8
optimizer: {lr: 1.0e-4}

save_folder: runs/answering
save_overwrite: true
