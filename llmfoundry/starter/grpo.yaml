# Teaches a small chat model to give a sum and then stop, by reinforcement learning, in about two minutes on a laptop.
# It never sees a right reply. It samples several for each question, and learns to prefer those with a higher reward.
model:
  pretrained_model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder
  peft_config: {r: 16, lora_alpha: 32}  # LoRA; leave it out to train every weight

objective:
  name: grpo
  reward_funcs: [rewards.py:right_and_brief]  # your own functions, or built-in ones such as number_match
  num_generations: 8  # replies for each prompt
  max_completion_length: 15  # in tokens

train_loader:
  dataset: {path: sums.jsonl}  # a prompt, and any columns that the rewards need
eval_loader:
  dataset: {path: held-out-sums.jsonl}  # `llmfoundry eval` compares base and tuned model on these
eval_first: true

max_duration: 30ba
global_train_batch_size: 4  # prompts in each step
optimizer: {lr: 2.0e-4}  # this suits LoRA on a small model; leave it out if you train every weight

save_folder: runs/grpo
