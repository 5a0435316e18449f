"""The keys of an axolotl YAML that have no effect here or are refused, each with the reason."""


def _by_key(by_reason: dict[str, str]) -> dict[str, str]:
    return {key: reason for reason, keys in by_reason.items() for key in keys.split()}


_IN_THE_PROCESS = "replies are sampled in the training process, or as objective.sampler says"

NO_EFFECT = _by_key(
    {
        "the fast path chooses its own kernels": """
            attn_implementation flash_attention xformers_attention sdp_attention flex_attention eager_attention
            sage_attention flex_attn_compile_kwargs flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_mlp
            flash_attn_fuse_qkv flash_attn_d512 flash_optimum large_head_attention sdpa_varlen fused_attn_kernel
            gemma4_hybrid_attn_impl liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_swiglu
            liger_glu_activation liger_cross_entropy liger_fused_linear_cross_entropy liger_kernel_impl
            dpo_use_liger_kernel cut_cross_entropy chunked_cross_entropy chunked_cross_entropy_num_chunks
            lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel unsloth_cross_entropy_loss
            unsloth_lora_mlp unsloth_lora_qkv unsloth_lora_o unsloth_rms_norm unsloth_rope use_kernels use_scattermoe
            use_sonicmoe use_dsv4_kernels use_glm_dsa_kernels dsv4_fp4_grouped_mode experts_implementation
            expert_backend moe_bnb_fast moe_dequant_chunk_size llama4_linearized_experts autotune_cache_path
            autotune_neighborhood autotune_profiles tf32 torch_compile_backend torch_compile_mode
            torch_compile_options torch_compile_regional deepcompile heads_k_stride ring_attn_func""",
        "the model's processor resizes images with its own filter": "image_resize_algorithm",
        "it only saves time, and bf16 is used in its place": "fp8 fp8_config fp8_enable_fsdp_float8_all_gather",
        "experts are placed as all other weights are": """
            expert_parallel_size expert_parallel_backend expert_parallel_num_nvl_bytes
            expert_parallel_token_capacity""",
        "the fast path packs every micro-batch, and pads nothing": """
            pad_to_sequence_len pad_to_multiple_of eval_sample_packing batch_flattening group_by_length
            sample_packing_group_size sample_packing_bin_size sample_packing_sequentially sample_packing_eff_est
            sample_packing_mp_start_method multipack_real_batches pretrain_multipack_attn dpo_padding_free
            pretrain_multipack_buffer_size streaming_multipack_buffer_size""",
        "the plan fits micro-batches and activation checkpointing to the memory": """
            auto_find_batch_size layer_offloading selective_checkpointing ple_cpu_offload
            gradient_checkpointing_kwargs tiled_mlp tiled_mlp_num_shards tiled_mlp_use_original_mlp gc_steps
            gc_collect_steps torch_empty_cache_steps gpu_memory_limit max_memory""",
        "rows are tokenized once, into a cache of our own": """
            dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory dataloader_num_workers
            dataloader_pin_memory dataloader_prefetch_factor remove_unused_columns skip_prepare_dataset
            num_dataset_shards_to_save total_num_tokens total_supervised_tokens""",
        "each epoch shuffles all data sets together": "shuffle_merged_datasets shuffle_before_merging_datasets",
        "the model's own files decide": """
            model_type type_of_model cls_model_config tokenizer_type tokenizer_use_fast tokenizer_use_mistral_common
            is_multimodal is_llama_derived_model is_mistral_derived_model is_qwen_derived_model
            is_falcon_derived_model lora_fan_in_fan_out""",
        "the token that ends a turn is found from the chat template": "eot_tokens",
        "the replies are found from the chat template": "role_boundaries",
        "the engine places the weights and joins the ranks": """
            device device_map local_rank world_size ddp ddp_find_unused_parameters ddp_bucket_cap_mb
            ddp_broadcast_buffers fsdp_version fsdp_final_state_dict_type low_cpu_mem_usage lora_on_cpu
            qlora_sharded_model_loading experimental_skip_move_to_device accelerator_config use_ray ray_num_workers
            ray_run_name resources_per_worker""",
        "trained weights are always fp32": """
            embeddings_skip_upcast peft_autocast_adapter_dtype lora_fp32_gradients fp32_norms torch_dtype""",
        "weights that are stored quantized are dequantized as they load": """
            model_quantization_config model_quantization_config_kwargs""",
        "a merged model is not quantized again": "nvfp4_merge_aware",
        _IN_THE_PROCESS: "vllm lora_merge_aware",
        "load_in_4bit leaves fused experts unquantized": "quantize_moe_experts",
        "load_in_4bit uses bitsandbytes": "nf4_backend",
        "embeddings grow only by the new tokens, which start near the mean of the others": """
            resize_token_embeddings_to_32x mean_resizing_embeddings""",
        "the reference's log-probabilities are computed when that is cheapest": "precompute_ref_log_probs",
        "sequence_len alone limits a row": "max_prompt_len",
        "checkpoints are always whole, in safetensors, at the intervals": """
            save_only_model save_safetensors save_first_step tokenizer_save_jinja_files dynamic_checkpoint""",
        "a run stops only for a loss that is not finite; `llmfoundry report` shows spikes": """
            loss_watchdog_threshold loss_watchdog_patience""",
        "upload the model with `llmfoundry export --push`": "hub_model_id hub_strategy hub_revision",
        "merge with `llmfoundry export`": "merge_lora",
        "a token from `hf auth login` or HF_TOKEN is always used": "hf_use_auth_token",
        "evaluation reports loss, perplexity and token accuracy; `llmfoundry eval` scores replies": """
            do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_dataset bench_split""",
        "samples are greedy replies to evaluation prompts": """
            generation_temperature generation_top_p generation_top_k generation_prompt_ratio generation_do_sample""",
        "trackers get the metrics, and no models": "wandb_watch wandb_log_model hf_mlflow_log_artifacts",
        "the trackers are TensorBoard, MLflow and Weights & Biases": """
            use_comet comet_api_key comet_workspace comet_project_name comet_experiment_key comet_mode comet_online
            comet_experiment_config use_trackio trackio_project_name trackio_run_name trackio_space_id use_swanlab
            swanlab_project swanlab_experiment_name swanlab_description swanlab_mode swanlab_workspace
            swanlab_log_model swanlab_log_completions swanlab_completion_log_interval swanlab_completion_max_buffer
            use_otel_metrics otel_metrics_host otel_metrics_port""",
        "metrics.jsonl always has the speed": "include_tokens_per_second include_tkps",
        "every run is seeded, and every key is checked": "full_determinism strict debug",
        "it changes no row in axolotl either; set train_loader.dataset.system_prompt": "default_system_message",
        "axolotl does not read it either": "eta_min adam_eps",
    }
)

REFUSED = _by_key(
    {
        "use adapter: qlora with load_in_4bit: true, or leave the weights unquantized": """
            gptq gptq_disable_exllama""",
        "quantization-aware training is not offered": "qat use_onebitllms",
        "quantize the trained model with `llmfoundry export --format gguf`": "quantization",
        "energy-based finetuning is not offered": "ebft",
        "reward models are not offered": "reward_model process_reward_model num_labels center_rewards_coefficient",
        "diffusion models are not offered": "diffusion diffusion_lm diffusion_decision",
        "this change to the loss is not offered": """
            use_eaft eaft_alpha eaft_k use_dft liger_use_token_scaling dpo_use_weighting dpo_ld_alpha dpo_norm_loss
            dpo_loss_weights""",
        "adapters are plain LoRA, DoRA or rsLoRA": """
            peft peft_layer_replication relora relora_steps relora_prune_ratio relora_cpu_offload""",
        "use unfrozen_parameters, which stay the same throughout": """
            lisa_n_layers lisa_step_interval lisa_layers_attribute spectrum_top_fraction""",
        "the schedules are cosine, linear and constant, after a linear warm-up": """
            lr_quadratic_warmup cosine_constant_lr_ratio lr_scheduler_kwargs lr_div_factor jagged_restart_steps
            jagged_restart_warmup_steps jagged_restart_anneal_steps""",
        "AdamW takes adam_beta1, adam_beta2, adam_epsilon and weight_decay": "optim_target_modules",
        "remove the duplicates from the data; `llmfoundry validate` lists them": "dataset_exact_deduplication",
        "save a tokenizer that has these tokens, and name it in tokenizer_config": "added_tokens_overrides",
        "this change to the model is not offered": """
            use_pose scaling_softmax shrink_embeddings s2_attention llmcompressor""",
        "put it under overrides_of_model_config": "rope_scaling",
        "there is one training loop": "trainer_cls",
    }
)

NO_EFFECT_UNDER_TRL = _by_key(
    {
        _IN_THE_PROCESS: """
            use_vllm vllm_mode vllm_server_host vllm_server_port vllm_server_timeout vllm_enable_sleep_mode vllm_device
            vllm_gpu_memory_utilization vllm_max_model_len vllm_dtype vllm_lora_sync vllm_sync_interval
            vllm_merge_check_interval vllm_importance_sampling_correction vllm_importance_sampling_mode
            vllm_importance_sampling_cap async_prefetch use_data_producer prefetch_depth max_staleness
            max_inflight_tasks streaming_partial_batch streaming_min_groups""",
        "each step samples the replies that it trains on": "generation_batch_size",
        "the fast path chooses its own kernels and micro-batches": "use_liger_loss token_budget",
        "a group with equal rewards always costs no backward pass": "skip_zero_advantage_batches",
        "reward functions run in the training process": "reward_num_workers",
        "rollouts.jsonl and `llmfoundry report` show the replies": """
            log_completions num_completions_to_print log_multimodal""",
        "the KL term is always corrected": "use_bias_correction_kl",
        "it belongs to a feature that is not offered": """
            ref_model_mixup_alpha ref_model_sync_steps replay_recompute_logps reroll_max_groups entropy_target
            entropy_coef_delta entropy_coef_min entropy_coef_max""",
    }
)

REFUSED_UNDER_TRL = _by_key(
    {
        "the reference stays the model as it was before step 1": "sync_ref_model",
        "sampling takes temperature, top_p, top_k and min_p": "generation_kwargs vllm_guided_decoding_regex",
        "for several turns, name functions in objective.tools": "rollout_func",
        "a classifier uses its own tokenizer": "reward_processing_classes",
        "each batch is trained as it was sampled": "replay_buffer_size off_policy_mask_threshold",
        "this change to the loss is not offered": "entropy_coef use_adaptive_entropy",
    }
)
