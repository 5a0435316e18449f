# An Azure ML component that validates a finetuning job. It has the inputs and the output of ft_nlp_common_validation.
#   az ml component create --file yamls/azureml/validation.yaml
name: llmfoundry_validation
version: 0.1.0
type: command
display_name: Validate a finetuning job
description: Checks the settings, every row and the model, and writes the problems and the plan as JSON.
is_deterministic: true
environment:
  build: {path: ../.., dockerfile_path: yamls/azureml/Dockerfile}

inputs:
  mlflow_model_path:
    type: mlflow_model
    optional: true
    description: The base model.
  task_name:
    type: string
    default: SingleLabelClassification
    optional: true
    description: What is learned.
  compute_finetune:
    type: string
    default: serverless
    optional: true
    description: Where training runs.
  compute_model_import:
    type: string
    default: serverless
    optional: true
    description: Where the model is imported.
  compute_data_preprocess:
    type: string
    default: serverless
    optional: true
    description: Where the data is prepared.
  num_nodes_finetune:
    type: integer
    default: 1
    optional: true
    description: Nodes.
  number_of_gpu_to_use_finetuning:
    type: integer
    default: 1
    optional: true
    description: GPUs on each node.
  train_file_path:
    type: uri_file
    optional: true
    description: The train rows.
  validation_file_path:
    type: uri_file
    optional: true
    description: The validation rows.
  test_file_path:
    type: uri_file
    optional: true
    description: The test rows.
  train_mltable_path:
    type: mltable
    optional: true
    description: The train rows, as an MLTable.
  validation_mltable_path:
    type: mltable
    optional: true
    description: The validation rows, as an MLTable.
  test_mltable_path:
    type: mltable
    optional: true
    description: The test rows, as an MLTable.
  user_column_names:
    type: string
    optional: true
    description: The task's columns, joined by commas.
  system_properties:
    type: string
    optional: true
    description: Accepted, and not read.
  num_train_epochs:
    type: integer
    optional: true
    description: Epochs.
  max_steps:
    type: integer
    optional: true
    description: If positive, it takes the place of the epochs.
  per_device_train_batch_size:
    type: integer
    optional: true
    description: Rows of a step on each GPU.
  per_device_eval_batch_size:
    type: integer
    optional: true
    description: Rows evaluated at once on each GPU.
  auto_find_batch_size:
    type: string
    enum: ["true", "false"]
    default: "false"
    optional: true
    description: Micro-batches are cut to fit either way.
  learning_rate:
    type: number
    optional: true
    description: The peak rate.
  adam_beta1:
    type: number
    optional: true
    description: AdamW's first decay.
  adam_beta2:
    type: number
    optional: true
    description: AdamW's second decay.
  adam_epsilon:
    type: number
    optional: true
    description: AdamW's epsilon.
  precision:
    type: string
    enum: ["32", "16"]
    default: "32"
    optional: true
    description: 16 is mixed precision.
  apply_lora:
    type: string
    enum: ["true", "false"]
    default: "false"
    optional: true
    description: Train an adapter.
  apply_deepspeed:
    type: string
    enum: ["true", "false"]
    default: "false"
    optional: true
    description: Shard with ZeRO.
  deepspeed_stage:
    type: string
    enum: ["2", "3"]
    default: "2"
    optional: true
    description: The stage of ZeRO.
  apply_ort:
    type: string
    enum: ["true", "false"]
    default: "false"
    optional: true
    description: Train in ONNX Runtime.
  ignore_mismatched_sizes:
    type: string
    enum: ["true", "false"]
    default: "true"
    optional: true
    description: Replace a head of another size.
  max_seq_length:
    type: integer
    default: -1
    optional: true
    description: Tokens; -1 is the model's own limit.

outputs:
  validation_info:
    type: uri_file
    description: The report.

command: >-
  python -m llmfoundry validate
  $[[--mlflow_model_path '${{inputs.mlflow_model_path}}']]
  $[[--task_name '${{inputs.task_name}}']]
  $[[--compute_finetune '${{inputs.compute_finetune}}']]
  $[[--compute_model_import '${{inputs.compute_model_import}}']]
  $[[--compute_data_preprocess '${{inputs.compute_data_preprocess}}']]
  $[[--num_nodes_finetune '${{inputs.num_nodes_finetune}}']]
  $[[--number_of_gpu_to_use_finetuning '${{inputs.number_of_gpu_to_use_finetuning}}']]
  $[[--train_file_path '${{inputs.train_file_path}}']]
  $[[--validation_file_path '${{inputs.validation_file_path}}']]
  $[[--test_file_path '${{inputs.test_file_path}}']]
  $[[--train_mltable_path '${{inputs.train_mltable_path}}']]
  $[[--validation_mltable_path '${{inputs.validation_mltable_path}}']]
  $[[--test_mltable_path '${{inputs.test_mltable_path}}']]
  $[[--user_column_names '${{inputs.user_column_names}}']]
  $[[--system_properties '${{inputs.system_properties}}']]
  $[[--num_train_epochs '${{inputs.num_train_epochs}}']]
  $[[--max_steps '${{inputs.max_steps}}']]
  $[[--per_device_train_batch_size '${{inputs.per_device_train_batch_size}}']]
  $[[--per_device_eval_batch_size '${{inputs.per_device_eval_batch_size}}']]
  $[[--auto_find_batch_size '${{inputs.auto_find_batch_size}}']]
  $[[--learning_rate '${{inputs.learning_rate}}']]
  $[[--adam_beta1 '${{inputs.adam_beta1}}']]
  $[[--adam_beta2 '${{inputs.adam_beta2}}']]
  $[[--adam_epsilon '${{inputs.adam_epsilon}}']]
  $[[--precision '${{inputs.precision}}']]
  $[[--apply_lora '${{inputs.apply_lora}}']]
  $[[--apply_deepspeed '${{inputs.apply_deepspeed}}']]
  $[[--deepspeed_stage '${{inputs.deepspeed_stage}}']]
  $[[--apply_ort '${{inputs.apply_ort}}']]
  $[[--ignore_mismatched_sizes '${{inputs.ignore_mismatched_sizes}}']]
  $[[--max_seq_length '${{inputs.max_seq_length}}']]
  --validation-info '${{outputs.validation_info}}'
