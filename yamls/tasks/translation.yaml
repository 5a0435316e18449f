# Translates short notices. The columns are named after the languages.
#   composer train.py yamls/tasks/translation.yaml
task: {name: translation, source_lang: en, target_lang: de}
model: {pretrained_model_name_or_path: google-t5/t5-small}

train_loader:
  dataset:
    path: ../../examples/notices.tsv
    carve: {validation: 0.1, test: 0.1}

max_duration: 4ep
global_train_batch_size: 8
optimizer: {lr: 5.0e-4}

save_folder: runs/translation
save_overwrite: true
