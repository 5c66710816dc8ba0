"""Every private or undocumented part of transformers, accelerate, peft and TRL that we use, by the feature it serves.

A path is `module:attribute`. Parameters are listed by name, without `self`.
"""

import enum
from typing import NamedTuple


class Feature(enum.StrEnum):
    """As errors name them."""

    TRAINING = "AutoParallelTrainer"
    SAVING = "saving checkpoints (save_strategy)"
    RESUMING = "resume_from_checkpoint"
    RESUMING_STOCK = "loading a checkpoint of the upstream Trainer"
    BEST_MODEL = "load_best_model_at_end"
    HUB = "push_to_hub"
    PREEMPTION = "enable_jit_checkpoint"
    EXPORT = "save_model on a split model, and `trainer-ext export`"
    LAZY_LOADING = "load_lazily"
    LAZY_QUANTIZATION = "load_lazily with a quantization_config"
    LAYERS = "splitting a model by its layers"
    PIPELINE = "pipeline_parallel_degree"
    PIPELINE_CACHE = "the key-value cache under a pipeline"
    FUSED_LOSS = "the fused loss"
    HOST_PADDING = "reading padding masks without waiting for the GPU"
    EXPERT_ADAPTERS = "LoRA on experts under tensor_parallel_degree"
    PLANNING = "building a model from its configuration, in `plan` and `check`"
    STEP_CHECK = "training on a version that trainer-ext was not tested with"
    UNPACKED_ADAPTERS = "gather_model and named_weights on a quantized base"
    SPLIT_HEADS = "TRL's fused head on a split vocabulary"
    SPLIT_DIVERGENCE = "distillation on a split vocabulary"
    DPO = "DPOTrainer"
    KTO = "KTOTrainer"
    GRPO = "GRPOTrainer"
    RLOO = "RLOOTrainer"
    DISTILLATION = "DistillationTrainer"
    VLLM = "use_vllm"


class Use(enum.Enum):
    OVERRIDE = "upstream must still call it, with just these parameters"
    CALL = "it must still start with these parameters, and need no others"
    LEADING = "it must still start with these parameters; we pass the others on"
    REPLACED = "ours takes its calls, so it may have no parameters but these; earlier releases lack the last ones"
    KEYWORDS = "it must still have these parameters, in any place"
    IMPORT = "it must exist"
    ATTRIBUTE = "instances get it as they run, so the source of its owner must still use it"


class Part(NamedTuple):
    use: Use
    path: str
    parameters: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.path.replace(":", ".").rpartition(".")[2]


def _override(path: str, parameters: str = "") -> Part:
    return Part(Use.OVERRIDE, path, tuple(parameters.split()))


def _call(path: str, parameters: str = "") -> Part:
    return Part(Use.CALL, path, tuple(parameters.split()))


def _replaced(path: str, parameters: str) -> Part:
    return Part(Use.REPLACED, path, tuple(parameters.split()))


def _keywords(path: str, parameters: str) -> Part:
    return Part(Use.KEYWORDS, path, tuple(parameters.split()))


def _imports(module: str, names: str) -> list[Part]:
    return [Part(Use.IMPORT, f"{module}:{name}") for name in names.split()]


def _attributes(owner: str, names: str) -> list[Part]:
    return [Part(Use.ATTRIBUTE, f"{owner}.{name}") for name in names.split()]


_TRAINER = "transformers.trainer:Trainer"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_CONFIG = "transformers.configuration_utils:PreTrainedConfig"
_VLLM = "trl.generation.vllm_generation:VLLMGeneration"
_CONVERSIONS = "transformers.core_model_loading"

_OUTPUT_DIR = _call(f"{_TRAINER}._get_output_dir", "trial")
_LOAD_WEIGHTS = _override(f"{_TRAINER}._load_from_checkpoint", "resume_from_checkpoint model")
_SAVE_CHECKPOINT = [
    _override(f"{_TRAINER}._save_checkpoint", "model trial"),
    _call(f"{_TRAINER}._save", "output_dir state_dict"),
    _call(f"{_TRAINER}.save_model", "output_dir _internal_call"),
    _call(f"{_TRAINER}._save_optimizer_and_scheduler", "output_dir"),
    _call(f"{_TRAINER}._save_scaler", "output_dir"),
    _call(f"{_TRAINER}._save_rng_state", "output_dir"),
]
_CONVERT_NAMES = [
    _call("transformers.conversion_mapping:get_model_conversion_mapping", "model"),
    _call(f"{_CONVERSIONS}:rename_source_key", "source_key weight_renamings weight_converters"),
    *_imports(_CONVERSIONS, "WeightConverter"),
    *_attributes(f"{_CONVERSIONS}:WeightConverter", "_weight_conversions"),  # that module notes it on the model
]
_CONVERT_WEIGHTS = [
    *_CONVERT_NAMES,
    *_imports(_CONVERSIONS, "WeightRenaming Concatenate MergeModulelist Transpose dot_natural_key"),
    _call(f"{_CONVERSIONS}:WeightConverter.add_tensor", "target_key source_key source_pattern future"),
    _call(f"{_CONVERSIONS}:WeightConverter.convert", "layer_name model config"),
]


_SCORING = "_compute_loss _tokenize_prompts"
_REWARDS = "_calculate_rewards _pending_extra_logs _pending_metrics _get_per_token_logps_and_entropies"
_TOOLS = "_tool_call_loop _environment_pool"


def _online_trainer(owner: str, others: str) -> list[Part]:
    """A trainer that generates its own batches."""
    names = "_step _metrics _generate _prepare_inputs _buffered_inputs _tokenizer _generate_and_score_completions"
    return _attributes(owner, f"{names} _generate_single_turn {others}")


PARTS: dict[Feature, list[Part]] = {
    Feature.TRAINING: [
        _override(f"{_TRAINER}.create_accelerator_and_postprocess"),
        _override(f"{_TRAINER}.set_initial_training_values", "args dataloader"),
        _override(f"{_TRAINER}.get_batch_samples", "epoch_iterator num_batches device"),
        _override(f"{_TRAINER}.training_step", "model inputs num_items_in_batch"),
        _override(f"{_TRAINER}._move_model_to_device", "model device"),
        _override(f"{_TRAINER}._build_accelerator_args", "kwargs"),
        _override(f"{_TRAINER}._get_num_items_in_batch", "batch_samples device"),
        _override(
            f"{_TRAINER}._init_training_state",
            "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        ),
        _override(
            f"{_TRAINER}._run_epoch",
            "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial ignore_keys_for_eval "
            "start_time resume_from_checkpoint epochs_trained steps_trained_in_current_epoch",
        ),
        _override(
            f"{_TRAINER}._maybe_log_save_evaluate",
            "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
        ),
        _override(f"{_TRAINER}._finalize_training", "trial num_train_samples start_time"),
        _call(f"{_TRAINER}._prepare_inputs", "inputs"),
        _call(f"{_TRAINER}._prepare_input", "data"),
        _OUTPUT_DIR,
        *_attributes(_TRAINER, "_tr_loss"),
        *_attributes(_TRAINER, "_train_batch_size _globalstep_last_logged current_gradient_accumulation_steps"),
        *_attributes("transformers.training_args:TrainingArguments", "_setup_devices _n_gpu"),
        *_attributes(_CONFIG, "_attn_implementation _attn_implementation_internal _experts_implementation_internal"),
        *_attributes(_MODEL, "_hf_peft_config_loaded _device_mesh gradient_checkpointing"),
        *_attributes(
            "transformers.utils.output_capturing:maybe_install_capturing_hooks", "_output_capturing_hooks_installed"
        ),
        *_attributes("accelerate.accelerator:Accelerator", "_is_accelerate_prepared _original_forward"),
    ],
    Feature.SAVING: [
        *_SAVE_CHECKPOINT,
        *_imports("transformers.trainer", "sort_checkpoints"),
    ],
    Feature.RESUMING: [
        _LOAD_WEIGHTS,
        _override(f"{_TRAINER}._load_optimizer_and_scheduler", "checkpoint"),
        *_attributes(_TRAINER, "_total_loss_scalar _load_scaler _load_rng_state"),
    ],
    Feature.RESUMING_STOCK: [
        *_CONVERT_WEIGHTS,
        *_attributes(_MODEL, "_keys_to_ignore_on_save"),
        _call("transformers.trainer_pt_utils:safe_globals"),
    ],
    Feature.BEST_MODEL: [_LOAD_WEIGHTS, _override(f"{_TRAINER}._load_best_model")],
    Feature.HUB: [_call(f"{_TRAINER}._push_from_checkpoint", "checkpoint_folder")],
    Feature.PREEMPTION: [*_SAVE_CHECKPOINT, *_imports("transformers.trainer_jit_checkpoint", "JITCheckpointCallback")],
    Feature.EXPORT: [
        *_CONVERT_NAMES,
        _call(f"{_CONVERSIONS}:revert_weight_conversion", "model state_dict"),
        _call(f"{_CONVERSIONS}:WeightConverter.reverse_transform"),
        _call("transformers.modeling_utils:remove_tied_weights_from_state_dict", "state_dict model"),
        _call(f"{_TRAINER}._save", "output_dir state_dict"),
        *_attributes(_MODEL, "_keys_to_ignore_on_save"),
    ],
    Feature.LAZY_LOADING: [
        *_CONVERT_WEIGHTS,
        *_attributes(_MODEL, "_is_hf_initialized"),
        _keywords(
            "transformers.utils.hub:cached_files",
            "_raise_exceptions_for_missing_entries _raise_exceptions_for_connection_errors",
        ),
    ],
    Feature.LAZY_QUANTIZATION: _imports("transformers.quantizers", "AutoHfQuantizer"),
    Feature.LAYERS: _attributes(_MODEL, "_no_split_modules _init_weights"),
    Feature.PIPELINE: _imports("transformers.utils.output_capturing", "_active_collector"),
    Feature.PIPELINE_CACHE: [
        *_imports("transformers.generation.utils", "GenerationMixin._prepare_cache_for_generation"),
        _call("transformers.generation.utils:GenerationMixin._supports_default_dynamic_cache"),
    ],
    Feature.FUSED_LOSS: [
        *_attributes(_MODEL, "_loss_function"),
        *_imports("transformers.loss.loss_utils", "LOSS_MAPPING"),
        _call(
            "transformers.loss.loss_utils:ForCausalLMLoss",
            "logits labels vocab_size num_items_in_batch ignore_index shift_labels",
        ),
    ],
    Feature.HOST_PADDING: [
        Part(
            Use.LEADING,
            "transformers.masking_utils:_preprocess_mask_arguments",
            ("config", "inputs_embeds", "attention_mask"),
        )
    ],
    Feature.EXPERT_ADAPTERS: _attributes("peft.tuners.lora.layer:ParamWrapper", "_did_swap_in_out_features"),
    Feature.PLANNING: [_call(f"{_MODEL}._from_config", "config")],
    Feature.STEP_CHECK: _imports(
        "accelerate.state", "PartialState._shared_state AcceleratorState._shared_state GradientState._shared_state"
    ),
    Feature.UNPACKED_ADAPTERS: _imports("peft.tuners.lora", "Linear"),
    Feature.SPLIT_HEADS: [
        *_imports("trl.trainer.utils", "_ChunkedLogProbFunction"),
        _replaced(
            "trl.kernels:ChunkedLogProbFunction.forward",
            "ctx hidden weight bias targets temperature chunk_size final_logit_softcapping logit_scale outputs "
            "support_ids score_ids vocab_size",
        ),
    ],
    Feature.SPLIT_DIVERGENCE: [
        *_attributes("trl.trainer.distillation_trainer:DistillationTrainer", "_compute_loss"),
        _replaced(
            "trl.trainer.distillation_trainer:ChunkedDivergenceFunction.forward",
            "ctx student_hidden student_weight student_bias teacher_hidden teacher_weight teacher_bias beta "
            "temperature student_logit_scale student_final_logit_softcapping teacher_logit_scale "
            "teacher_final_logit_softcapping vocab_size",
        ),
    ],
    Feature.DPO: _attributes("trl.trainer.dpo_trainer:DPOTrainer", "_precompute_ref_logps _metrics"),
    Feature.KTO: _attributes(
        "trl.trainer.kto_trainer:KTOTrainer", "_precompute_ref_logps _metrics _total_train_tokens"
    ),
    Feature.GRPO: _online_trainer(
        "trl.trainer.grpo_trainer:GRPOTrainer",
        f"{_REWARDS} {_TOOLS} {_SCORING} _last_world_entropy _entropy_window_stats _entropy_bonus_enabled",
    ),
    Feature.RLOO: _online_trainer("trl.trainer.rloo_trainer:RLOOTrainer", f"{_REWARDS} {_SCORING}"),
    Feature.DISTILLATION: _online_trainer(
        "trl.trainer.distillation_trainer:DistillationTrainer", f"{_TOOLS} _multi_teacher _forward_redirection"
    ),
    Feature.VLLM: [
        _override(f"{_VLLM}._iter_named_params"),
        _call(f"{_VLLM}.sync_weights"),
        _call(f"{_VLLM}.generate", "prompts images num_generations profiler"),
        *_imports("trl.generation.vllm_generation", "gather_object broadcast_object_list"),
    ],
}

# strategies/ cannot import this package. It names these itself, where handing them in would be longer than the use.
NAMED_IN_STRATEGIES = {
    *("_no_split_modules", "_init_weights"),
    *("_experts_implementation_internal", "_did_swap_in_out_features"),
}
