"""The `fsdp_config` section."""

from typing import Annotated, ClassVar, Literal

from llmfoundry.config.section import Count, Section, UpperCase

_FSDP1 = "FSDP2 has no such setting"


class FsdpConfig(Section):
    sharding_strategy: Annotated[Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "NO_SHARD"], UpperCase] = (
        "FULL_SHARD"
    )
    data_parallel_shard_degree: Count | Literal[-1] = -1
    data_parallel_replicate_degree: Count | None = None
    mixed_precision: Annotated[Literal["DEFAULT", "PURE", "FULL"], UpperCase] = "DEFAULT"
    cpu_offload: bool = False
    activation_checkpointing: bool | None = None

    NO_EFFECT: ClassVar = {
        **dict.fromkeys(
            ("backward_prefetch", "forward_prefetch", "limit_all_gathers", "use_orig_params", "verbose"), _FSDP1
        ),
        "activation_checkpointing_reentrant": "checkpointing is never reentrant",
        "state_dict_type": "checkpoints are always written in parallel, and load at any world size",
        "sync_module_states": "rank 0 always reads the weights and sends them",
    }
    REFUSED: ClassVar = {"activation_cpu_offload": "set activation_offloading: true"}
