# Questions about images: LoRA on Qwen3.5 9B, on one GPU of 40 GB. The frozen tower runs once for each image.
#   composer -n 1 train.py yamls/images.yaml train_loader.dataset.path=questions.csv
model:
  pretrained_model_name_or_path: Qwen/Qwen3.5-9B
  peft_config: {r: 16, lora_alpha: 32}
  train_vision: false  # projector, or true, if your images are unlike photos and documents

processor:
  kwargs: {max_pixels: 589824}  # 768 x 768, which is 576 tokens

train_loader:
  dataset:
    path: ../examples/charts/questions.csv  # with the columns image, question and answer
    holdout: 0.1

max_seq_len: 4096
max_duration: 3ep
global_train_batch_size: 16
optimizer: {lr: 2.0e-4}

save_folder: runs/images
autoresume: true
