# Reinforcement learning on GSM8K, with LoRA on one GPU of 24 GB. It needs no code, and has not run on a real GPU.
#   llmfoundry train yamls/gsm8k-grpo.yaml
#   llmfoundry eval runs/gsm8k-grpo
model:
  pretrained_model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
  peft_config: {r: 16, lora_alpha: 32}

objective:
  name: grpo
  reward_funcs: [number_match]  # 1 if the reply's last number is that of the worked answer, which is never trained
  num_generations: 8
  max_completion_length: 512

train_loader:
  dataset:
    hf_name: openai/gsm8k
    hf_kwargs: {name: main}
    split: train
    columns: {prompt: question, response: answer}
    system_prompt: Reason step by step, and end with the number that answers the question.
    holdout: 0.04
test_loader:
  dataset: {hf_name: openai/gsm8k, hf_kwargs: {name: main}, split: test}

max_duration: 1ep
global_train_batch_size: 16  # prompts
optimizer: {lr: 2.0e-5}
eval_interval: 50ba
eval_first: true

save_folder: runs/gsm8k-grpo
autoresume: true
