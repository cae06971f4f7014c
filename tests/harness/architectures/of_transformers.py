"""Models of transformers. A row has the class, its inputs, and the settings that differ from `TINY`."""

import copy
import dataclasses

import torch

from .inputs import (
    causal,
    classes,
    ids,
    illustrated,
    noise,
    pairs,
    pixels,
    plus,
    segments,
    speech,
    text,
    translation,
    waveform,
)
from .table import (
    HEADS,
    IMAGE,
    INNER,
    NEITHER,
    NON_REENTRANT,
    SIDE,
    VOCAB,
    WIDE,
    from_noise,
    rows,
)

# Each configuration takes those of these settings that it has.
TINY = {
    name: value
    for value, names in [
        (VOCAB, "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size"),
        (WIDE, "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim embedding_size projection_dim"),
        (INNER, "intermediate_size d_ff d_inner n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"),
        (12, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (2, "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"),
        (2, "num_encoder_layers num_decoder_layers"),
        (HEADS, "num_attention_heads num_heads n_head n_heads num_key_value_heads"),
        (HEADS, "encoder_attention_heads decoder_attention_heads"),
        (WIDE // HEADS, "head_dim d_kv d_head"),
        (4, "num_experts num_local_experts n_routed_experts sliding_window"),
        (2, "num_experts_per_tok"),
        (1, "n_group topk_group first_k_dense_replace"),
        (64, "max_position_embeddings n_positions max_seq_len"),
        (SIDE, "image_size"),
        (8, "patch_size"),
        (IMAGE, "image_token_id image_token_index"),
        (0, "pad_token_id"),
        (1, "bos_token_id decoder_start_token_id"),
        (2, "eos_token_id"),
    ]
    for name in names.split()
}


def tiny(config_class, **settings):
    """A dictionary among the settings, under the name of a part's configuration, makes that part tiny too."""
    from transformers import CONFIG_MAPPING

    known = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in TINY.items() if name in known} | copy.deepcopy(settings)
    for name, part_class in config_class.sub_configs.items():
        if isinstance(part := settings.get(name), dict):
            settings[name] = tiny(
                CONFIG_MAPPING[part.pop("model_type")] if "model_type" in part else part_class, **part
            )
    return config_class(**settings)


def transformer(name, **settings):
    import transformers

    model_class = getattr(transformers, name)
    return model_class(tiny(model_class.config_class, **settings))


LAYER_DROP = dict(encoder_layers=3, decoder_layers=3, encoder_layerdrop=0.3, decoder_layerdrop=0.3)
TWO_KINDS = dict(layer_types=["sliding_attention", "full_attention"])

row = rows("Text decoders", transformer, causal)
row("LlamaForCausalLM", rope_parameters=dict(rope_type="dynamic", factor=2.0), max_position_embeddings=4)
row("GPT2LMHeadModel")
row("GPTNeoXForCausalLM")
row("GPTJForCausalLM", rotary_dim=4)
row("GPTBigCodeForCausalLM")
row("OPTForCausalLM", num_hidden_layers=4, layerdrop=0.3)
row("BloomForCausalLM", pretraining_tp=2, slow_but_exact=True)
row("FalconForCausalLM", alibi=True, ffn_hidden_size=INNER)
row("MptForCausalLM")
row("Phi3ForCausalLM")
row("Qwen3ForCausalLM", tie_word_embeddings=True)
row("Gemma2ForCausalLM")
row("CohereForCausalLM", use_qk_norm=True)
row("DiffLlamaForCausalLM")
row("BitNetForCausalLM")
row("ApertusForCausalLM")
row("XGLMForCausalLM", num_layers=4, layerdrop=0.3)
row("CTRLLMHeadModel", dff=INNER, checkpoints=NEITHER)
row("XLNetLMHeadModel", text, checkpoints=NEITHER)
# Reformer seeds its dropout from the system, so no two runs with dropout are alike.
row(
    "ReformerModelWithLMHead", causal, is_decoder=True, attn_layers=["local", "lsh"], attention_head_size=8,
    feed_forward_size=INNER, axial_pos_shape=(2, 4), axial_pos_embds_dim=(8, 8), local_attn_chunk_length=4,
    lsh_attn_chunk_length=4, num_buckets=2, hash_seed=0, hidden_dropout_prob=0.0,
    local_attention_probs_dropout_prob=0.0, checkpoints=NEITHER,
)  # fmt: skip
row(
    "Gemma3nForCausalLM", num_hidden_layers=4, layer_types=TWO_KINDS["layer_types"] * 2, num_kv_shared_layers=2,
    vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=4, laurel_rank=4, altup_coef_clip=0.02,
    activation_sparsity_pattern=[0.5, 0.0, 0.0, 0.0],
)  # fmt: skip

row = rows("Text encoders", transformer, text)
row("BertForMaskedLM")
row("AlbertForMaskedLM", num_hidden_layers=3, checkpoints=NEITHER)
row(
    "DebertaV2ForMaskedLM", relative_attention=True, position_buckets=4, pos_att_type=["p2c", "c2p"], share_att_key=True
)
row("ModernBertForMaskedLM", local_attention=4, cls_token_id=1, sep_token_id=2)
row("MobileBertForMaskedLM", embedding_size=8, intra_bottleneck_size=8, num_feedforward_networks=2)
row("LongformerForMaskedLM", attention_window=4)
row("ConvBertForMaskedLM")
row("FNetForMaskedLM")
row("FunnelForMaskedLM", block_sizes=[1, 1], block_repeats=[2, 1], num_decoder_layers=1, checkpoints=NEITHER)
row("IBertForMaskedLM", quant_mode=True, checkpoints=NEITHER)
row("FlaubertWithLMHeadModel", n_layers=4, layerdrop=0.3, checkpoints=NEITHER)
row("RoFormerForMaskedLM")
row("EsmForMaskedLM", position_embedding_type="rotary", mask_token_id=3)

row = rows("Encoder-decoders", transformer, translation)
row("T5ForConditionalGeneration", decoder_start_token_id=1)
row(
    "LongT5ForConditionalGeneration", encoder_attention_type="transient-global", local_radius=2, global_block_size=2,
    decoder_start_token_id=1,
)  # fmt: skip
row("BartForConditionalGeneration", **LAYER_DROP)
row("MarianMTModel", **LAYER_DROP)
row("M2M100ForConditionalGeneration", **LAYER_DROP)
row("FSMTForConditionalGeneration", plus(translation, decoder_input_ids=lambda: ids(5)), checkpoints=NEITHER)
row("ProphetNetForConditionalGeneration", num_encoder_attention_heads=HEADS, num_decoder_attention_heads=HEADS)
row("T5GemmaForConditionalGeneration", encoder={}, decoder={})

row = rows("Mixtures of experts", transformer, causal)
LATENT = dict(kv_lora_rank=8, q_lora_rank=8, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
row("MixtralForCausalLM", output_router_logits=True, router_jitter_noise=0.1)
row("Qwen2MoeForCausalLM", num_experts=16, experts_implementation="eager")
row("Qwen3MoeForCausalLM", experts_implementation="batched_mm")
row("DeepseekV3ForCausalLM", moe_intermediate_size=8, **LATENT)
row("GptOssForCausalLM")
row("Llama4ForCausalLM", intermediate_size_mlp=INNER)
row("GraniteMoeForCausalLM")
row("JetMoeForCausalLM", kv_channels=8, checkpoints=NEITHER)
row("PhimoeForCausalLM")
row("DogeForCausalLM", is_moe=True)
row(
    "SwitchTransformersForConditionalGeneration", translation, num_sparse_encoder_layers=1, num_sparse_decoder_layers=1,
    num_experts=8, decoder_start_token_id=1,
)  # fmt: skip
row("NllbMoeForConditionalGeneration", translation, encoder_sparse_step=2, decoder_sparse_step=2, num_experts=8)

row = rows("State-space and recurrent", transformer, causal)
MAMBA = dict(mamba_n_heads=4, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=4)
row("MambaForCausalLM", state_size=4)
row("Mamba2ForCausalLM", num_heads=4, n_groups=1, state_size=4, chunk_size=4)
row("FalconMambaForCausalLM", state_size=4)
row("JambaForCausalLM", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False, mamba_d_state=4)
row("BambaForCausalLM", attn_layer_indices=[1], **MAMBA)
row("FalconH1ForCausalLM", mamba_d_ssm=32, **MAMBA)
row(
    "Zamba2ForCausalLM", num_hidden_layers=3, layers_block_type=["mamba", "hybrid", "hybrid"], n_mamba_heads=2,
    mamba_d_state=4, chunk_size=4, adapter_rank=2, use_mamba_kernels=False,
)  # fmt: skip
row("RecurrentGemmaForCausalLM", num_hidden_layers=3, lru_width=WIDE, attention_window_size=4)
row("RwkvForCausalLM", context_length=16, rescale_every=1)
row("xLSTMForCausalLM", hidden_size=128, num_blocks=2, chunk_size=4, mode="train")
row(
    "Qwen3NextForCausalLM", layer_types=["linear_attention", "full_attention"], linear_key_head_dim=4,
    linear_value_head_dim=4, linear_num_key_heads=2, linear_num_value_heads=2, moe_intermediate_size=8,
)  # fmt: skip
row("Lfm2ForCausalLM", full_attn_idxs=[1], block_multiple_of=8)
row("MiniMaxForCausalLM", block_size=4)

row = rows("Vision", transformer, classes)
STAGES = dict(hidden_sizes=[8, 16], depths=[1, 1])
SWIN = dict(patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=2)
RESNET = dict(model_type="resnet", embedding_size=8, out_indices=[1, 2], **STAGES)
row("ViTForImageClassification", lambda: classes(24) | {"interpolate_pos_encoding": True})
row(
    "ViTMAEForPreTraining", pixels, patch_size=4, decoder_hidden_size=WIDE, decoder_intermediate_size=INNER,
    decoder_num_hidden_layers=1, decoder_num_attention_heads=HEADS,
)  # fmt: skip
row(
    "BeitForImageClassification", use_relative_position_bias=True, use_shared_relative_position_bias=True,
    checkpoints=NON_REENTRANT,
)  # fmt: skip
row("Dinov2ForImageClassification", use_swiglu_ffn=True)
row("SwinForImageClassification", **SWIN)
row("Swinv2ForImageClassification", **SWIN)
row(
    "ResNetForImageClassification", lambda: classes(32), embedding_size=8, layer_type="basic", **STAGES,
    checkpoints=NEITHER,
)  # fmt: skip
row(
    "BitForImageClassification", lambda: classes(32), hidden_sizes=[32, 32], depths=[1, 1], num_groups=2,
    checkpoints=NEITHER,
)  # fmt: skip
row("ConvNextV2ForImageClassification", patch_size=4, num_stages=2, **STAGES, checkpoints=NEITHER)
row(
    "CvtForImageClassification", lambda: classes(32), embed_dim=[8, 8, 8], num_heads=[1, 1, 2], depth=[1, 2, 3],
    checkpoints=NEITHER,
)  # fmt: skip
row(
    "LevitForImageClassification", lambda: classes(64, count=16), image_size=64, patch_size=16,
    hidden_sizes=[16, 16, 16], num_attention_heads=[1, 1, 1], depths=[1, 0, 0], key_dim=[8, 8, 8], checkpoints=NEITHER,
)  # fmt: skip
row(
    "SegformerForSemanticSegmentation", segments, num_encoder_blocks=2, sr_ratios=[2, 1], patch_sizes=[7, 3],
    strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=8, num_labels=2, **STAGES,
)  # fmt: skip
row(
    "DetrForObjectDetection", lambda: pixels(32), loss=lambda out: from_noise(out.logits, out.pred_boxes),
    backbone_config=RESNET, num_queries=4,
)  # fmt: skip
row(
    "DeformableDetrForObjectDetection", lambda: pixels(32), loss=lambda out: from_noise(out.logits, out.pred_boxes),
    backbone_config=RESNET, d_model=32, num_queries=4, num_feature_levels=2,
)  # fmt: skip
row("VideoMAEForVideoClassification", lambda: noise(pixel_values=(4, 3, SIDE, SIDE)), num_frames=4)

row = rows("Audio and time series", transformer, speech)
WAVE = dict(
    conv_dim=(8, 8), conv_stride=(4, 2), conv_kernel=(8, 3), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
    num_hidden_layers=3, layerdrop=0.3, mask_time_prob=0.3, mask_time_length=2, ctc_loss_reduction="mean",
)  # fmt: skip
CODEC = dict(num_filters=4, upsampling_ratios=[2, 2], codebook_size=16, codebook_dim=WIDE)
row("Wav2Vec2ForCTC", **WAVE)
row("HubertForCTC", conv_pos_batch_norm=True, **WAVE)
row("WavLMForCTC", num_buckets=8, **WAVE, checkpoints=NON_REENTRANT)
row("Wav2Vec2ConformerForCTC", position_embeddings_type="rotary", conv_depthwise_kernel_size=3, **WAVE)
row("SEWDForCTC", position_buckets=8, **WAVE, checkpoints=NON_REENTRANT)
row(
    "WhisperForConditionalGeneration", lambda: noise(input_features=(8, 20)) | {"labels": ids(5), "use_cache": False},
    num_mel_bins=8, max_source_positions=10, apply_spec_augment=True, mask_time_length=2, **LAYER_DROP,
)  # fmt: skip
row(
    "SpeechT5ForSpeechToText", plus(speech, use_cache=False),
    **{k: v for k, v in WAVE.items() if k.startswith(("conv", "num_conv", "mask"))}, checkpoints=NON_REENTRANT,
)  # fmt: skip
row(
    "MoonshineForConditionalGeneration", lambda: noise(input_values=(2000,)) | {"labels": ids(5), "use_cache": False},
    encoder_num_hidden_layers=2, decoder_num_hidden_layers=2, encoder_num_attention_heads=HEADS,
    decoder_num_attention_heads=HEADS,
)  # fmt: skip
row("ASTForAudioClassification", lambda: noise(input_values=(20, 20)), max_length=20, num_mel_bins=20)
row(
    "EncodecModel", waveform, loss=lambda out: from_noise(out.audio_values), target_bandwidths=[0.2], sampling_rate=100,
    **CODEC, checkpoints=NEITHER,
)  # fmt: skip
row(
    "DacModel", waveform, loss=lambda out: out.loss.mean() + from_noise(out.audio_values), encoder_hidden_size=4,
    decoder_hidden_size=8, downsampling_ratios=[2], n_codebooks=2, codebook_size=16, codebook_dim=4,
    checkpoints=NEITHER,
)  # fmt: skip
row(
    "MimiModel", waveform, loss=lambda out: from_noise(out.audio_values), num_quantizers=2,
    vector_quantization_hidden_dimension=WIDE, upsample_groups=WIDE, sampling_rate=100, num_hidden_layers=1, **CODEC,
)  # fmt: skip
row(
    "PatchTSTForPrediction", lambda: noise(past_values=(16, 2), future_values=(4, 2)), num_input_channels=2,
    context_length=16, patch_length=4, patch_stride=4, prediction_length=4, checkpoints=NEITHER,
)  # fmt: skip

row = rows("Multimodal", transformer, pairs)
TOWERS = dict(text_config={}, vision_config={})
LLAMA = dict(model_type="llama")
row("CLIPModel", **TOWERS)
row("SiglipModel", **TOWERS)
row(
    "BlipForConditionalGeneration", lambda: text() | pixels(),
    text_config=dict(encoder_hidden_size=WIDE, sep_token_id=2), vision_config={},
)  # fmt: skip
row(
    "Blip2ForConditionalGeneration", lambda: illustrated(2), text_config=dict(model_type="opt"), vision_config={},
    qformer_config={}, num_query_tokens=2,
)  # fmt: skip
row(
    "LlavaForConditionalGeneration", lambda: illustrated(4), text_config=LLAMA,
    vision_config=dict(model_type="clip_vision_model"),
)  # fmt: skip
row(
    "Gemma3ForConditionalGeneration",
    plus(lambda: illustrated(4), token_type_ids=lambda: (torch.arange(12) < 4).long().expand(2, -1)),
    mm_tokens_per_image=4, text_config={}, vision_config=dict(model_type="siglip_vision_model"),
)  # fmt: skip
row(
    "Idefics3ForConditionalGeneration", lambda: illustrated(1, noise(pixel_values=(1, 3, SIDE, SIDE))),
    text_config=LLAMA, vision_config={},
)  # fmt: skip
row(
    "Qwen2VLForConditionalGeneration",
    lambda: illustrated(
        1,
        {
            "pixel_values": torch.randn(8, 384),
            "image_grid_thw": torch.tensor([[1, 2, 2]] * 2),
            "mm_token_type_ids": (torch.arange(9) < 1).long().expand(2, -1),
        },
    ),
    text_config=dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1])),
    vision_config=dict(depth=2),
)
row("GitForCausalLM", lambda: causal() | pixels(), vision_config={})
row("ViltForMaskedLM", lambda: text() | pixels())
row(
    "VisionEncoderDecoderModel", lambda: pixels() | {"labels": ids(5), "use_cache": False},
    encoder=dict(model_type="vit"), decoder=dict(model_type="trocr", is_decoder=True, add_cross_attention=True),
    pad_token_id=0, decoder_start_token_id=1,
)  # fmt: skip
