# Reinforcement learning on GSM8K with two GPUs of 80 GB: vLLM samples on one while the other trains. It has not run on
# a real GPU. Start the server in an environment of its own, by the command that `validate` prints.
#   llmfoundry validate yamls/gsm8k-grpo-vllm.yaml
#   CUDA_VISIBLE_DEVICES=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve ...
#   CUDA_VISIBLE_DEVICES=0 llmfoundry train yamls/gsm8k-grpo-vllm.yaml
model:
  pretrained_model_name_or_path: Qwen/Qwen2.5-7B-Instruct
  peft_config: {r: 16, lora_alpha: 32, trainable_token_indices: []}  # vLLM cannot serve trained token rows

objective:
  name: grpo
  reward_funcs: [number_match]
  num_generations: 8
  max_completion_length: 1024
  sampler:
    url: http://127.0.0.1:8000
    sample_ahead: true  # the next batch is sampled while this one trains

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
global_train_batch_size: 32  # prompts
optimizer: {lr: 2.0e-5}
eval_interval: 50ba
eval_first: true

save_folder: runs/gsm8k-grpo-vllm
autoresume: true
