# Full finetuning of an 8B model with DeepSpeed ZeRO-3, on two nodes of eight GPUs. The weights, gradients and optimizer
# state take 131 GB in all, which is 8.2 GB on each GPU. Put save_folder on shared storage, and run this on each node
# with its own --node_rank:
#   composer --world_size 16 --node_rank 0 --master_addr NODE0 --master_port 29500 train.py yamls/8b-zero3.yaml
# or under Slurm:
#   sbatch --nodes=2 scripts/slurm.sh yamls/8b-zero3.yaml
model:
  pretrained_model_name_or_path: Qwen/Qwen3-8B

train_loader:
  dataset:
    path: ../examples/tickets.jsonl
    holdout: 0.05

max_seq_len: 4096
max_duration: 2ep
global_train_batch_size: 128
optimizer: {lr: 1.0e-5}

deepspeed_config:  # or the path of a DeepSpeed JSON file
  zero_optimization:
    stage: 3
    overlap_comm: true

save_folder: runs/8b-zero3
autoresume: true
