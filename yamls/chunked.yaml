# Streams documents from jsonl files (chunks), on any number of ranks. An epoch trains each document once.
#   composer train.py yamls/chunked.yaml
# For a corpus of your own: llmfoundry chunk 'corpus/*.jsonl.gz' --out data --name web --validation 1000
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

train_loader:
  name: chunked
  dataset:
    root_dir: ../examples/chunks  # relative to the working directory, or else to this file
    sources: {workshop: 1}  # each subfolder of root_dir to read, with its weight

# A step is 2 x 64 tokens, because this corpus is tiny.
global_train_batch_size: 2
max_seq_len: 64
max_duration: 2ep
eval_first: true

save_folder: runs/chunked
save_overwrite: true
