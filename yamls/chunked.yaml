# Streams documents from jsonl chunks, on any number of ranks. An epoch trains each of them once.
#   composer train.py yamls/chunked.yaml
# For a corpus of your own: llmfoundry chunk 'corpus/*.jsonl.gz' --out data --name web --validation 1000
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M

train_loader:
  name: chunked
  dataset:
    root_dir: ../examples/chunks  # from the working directory, or else from this file
    sources: {workshop: 1}  # folder: weight

# A step is 2 x 64 tokens, because this corpus is tiny.
global_train_batch_size: 2
max_seq_len: 64
max_duration: 2ep
eval_first: true

save_folder: runs/chunked
save_overwrite: true
