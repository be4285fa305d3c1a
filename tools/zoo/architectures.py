"""The architectures, built from configurations with random weights, so that nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH, VOCABULARY, WIDTH, CLASSES = 3, 1003, 192, 11


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    batch: Callable[[int], dict[str, Any]]
    """Keyword arguments of about this length. Batches of images that must have one size change in number."""
    loss: Callable[[Any], Tensor] = lambda output: output.loss


@dataclass(frozen=True)
class Architecture:
    kind: str
    source: str
    build: Callable[[], Subject]


ARCHITECTURES: dict[str, Architecture] = {}


def _padding_mask(length: int) -> Tensor:
    kept = torch.tensor([length, length - 5, length // 2])
    return (torch.arange(length) < kept[:, None]).long()


def _text(length: int) -> dict[str, Any]:
    ids, mask = torch.randint(3, VOCABULARY, (BATCH, length)), _padding_mask(length)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _text_pairs(length: int) -> dict[str, Any]:
    return _text(length) | {"labels": _text(length - 9)["labels"]}


def _transformer(
    kind: str,
    name: str,
    head: str,
    batch: Callable[[int], dict[str, Any]] = _text,
    loss: Callable[[Any], Tensor] = lambda output: output.loss,
    **settings: Any,
) -> None:
    def build() -> Subject:
        import transformers

        config = transformers.AutoConfig.for_model(name, **settings)
        return Subject(getattr(transformers, f"AutoModel{head}").from_config(config), batch, loss)

    ARCHITECTURES[name] = Architecture(kind, "transformers", build)


_TOKENS: dict[str, Any] = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS: dict[str, Any] = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 6}
_ENCODER: dict[str, Any] = _TOKENS | _LAYERS | {"intermediate_size": 520}
_DECODER: dict[str, Any] = _ENCODER | {"use_cache": False}
_GROUPED: dict[str, Any] = _DECODER | {"num_key_value_heads": 2}
_BOTH: dict[str, Any] = {"d_model": WIDTH} | {
    f"{side}_{setting}": value
    for side in ("encoder", "decoder")
    for setting, value in [("layers", 1), ("attention_heads", 6), ("ffn_dim", 520)]
}
_SEQUENCES: dict[str, Any] = _TOKENS | {"decoder_start_token_id": 1, "use_cache": False}

_transformer("decoder", "gpt2", "ForCausalLM", **_TOKENS, **_LAYERS, use_cache=False)
_transformer("decoder", "llama", "ForCausalLM", **_GROUPED)
_transformer("decoder", "mistral", "ForCausalLM", **_GROUPED, sliding_window=16)
_transformer("decoder", "qwen3", "ForCausalLM", **_GROUPED, head_dim=32)
_transformer("decoder", "gemma2", "ForCausalLM", **_GROUPED, head_dim=32, sliding_window=16)
_transformer("decoder", "gpt_neox", "ForCausalLM", **_DECODER)
_transformer("decoder", "bloom", "ForCausalLM", **_TOKENS, **_LAYERS, use_cache=False)
_transformer("encoder", "bert", "ForMaskedLM", **_ENCODER)
_transformer("encoder", "albert", "ForMaskedLM", **_ENCODER, embedding_size=48)
_transformer("encoder", "deberta-v2", "ForMaskedLM", **_ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"])
_transformer("encoder", "modernbert", "ForMaskedLM", **_ENCODER, cls_token_id=1, sep_token_id=2, local_attention=16)
_transformer(
    "encoder-decoder", "t5", "ForSeq2SeqLM", _text_pairs, **_SEQUENCES, d_model=WIDTH, d_kv=24, d_ff=520, num_layers=1
)
_transformer("encoder-decoder", "bart", "ForSeq2SeqLM", _text_pairs, **_SEQUENCES, **_BOTH)
_transformer("experts", "mixtral", "ForCausalLM", **_GROUPED, num_local_experts=4)
_transformer("experts", "olmoe", "ForCausalLM", **_GROUPED, num_experts=4, num_experts_per_tok=2)
_STATES: dict[str, Any] = _TOKENS | {"hidden_size": WIDTH, "num_hidden_layers": 1, "state_size": 8, "use_cache": False}
_transformer("state space", "mamba", "ForCausalLM", lambda length: _text(length // 3), **_STATES)
_transformer("state space", "mamba2", "ForCausalLM", **_STATES, num_heads=12, head_dim=32, n_groups=2, chunk_size=16)


_LETTERS: dict[str, Any] = {"vocab_size": 29, "conv_dim": [48] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]}


def _spectrograms(length: int) -> dict[str, Any]:
    return {"input_features": torch.randn(BATCH, 40, 150), "labels": _text(length)["labels"]}


def _waveforms(length: int) -> dict[str, Any]:
    mask, letters = _padding_mask(length).repeat_interleave(20, dim=1), torch.randint(1, 29, (BATCH, 7))
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask, "labels": letters}


_transformer(
    "speech",
    "whisper",
    "ForSpeechSeq2Seq",
    _spectrograms,
    **_SEQUENCES,
    **_BOTH,
    num_mel_bins=40,
    max_source_positions=75,
)
_transformer(
    "speech",
    "wav2vec2",
    "ForCTC",
    _waveforms,
    **_ENCODER | _LETTERS,
    num_conv_pos_embeddings=16,
    mask_time_prob=0.0,
    layerdrop=0.0,
)


def _images(length: int, side: int | None = None) -> Tensor:
    return torch.randn(length // 12, 3, side, side) if side else torch.randn(BATCH + 1, 3, length + 20, length + 13)


def _classify(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(len(logits)) % CLASSES)


def _classifier(source: str, name: str, make: Callable[[Any], nn.Module], side: int | None = None) -> None:
    def build() -> Subject:
        return Subject(make(__import__(source)), lambda length: {"x": _images(length, side)}, _classify)

    ARCHITECTURES[name] = Architecture("vision", source, build)


def _timm(name: str, variant: str, side: int | None = None, **settings: Any) -> None:
    settings |= {"num_classes": CLASSES} | ({"img_size": side} if side else {})
    _classifier("timm", name, lambda timm: timm.create_model(variant, **settings), side)


_timm("vit", "vit_tiny_patch16_224", 112, depth=2, drop_path_rate=0.1)
_timm("swin", "swin_tiny_patch4_window7_224", 56, depths=(2, 1), num_heads=(3, 6), embed_dim=48)
_classifier("timm", "mixer", lambda timm: timm.models.MlpMixer(CLASSES, 96, num_blocks=2, embed_dim=WIDTH), 96)
_timm("convnext", "convnext_atto", depths=(1, 1, 1, 1))
_timm("efficientnet", "test_efficientnet")
_timm("mobilenet", "mobilenetv3_small_050")
_timm("nfnet", "test_nfnet")


def _resnext(vision: Any) -> nn.Module:
    resnet = vision.models.resnet
    model: nn.Module = resnet.ResNet(resnet.Bottleneck, [1] * 4, num_classes=CLASSES, groups=8, width_per_group=4)
    return model


_classifier("torchvision", "resnext", _resnext)
_classifier("torchvision", "densenet", lambda vision: vision.models.DenseNet(12, (2, 2, 2), 24, num_classes=CLASSES))
_classifier(
    "torchvision",
    "shufflenet",
    lambda vision: vision.models.ShuffleNetV2([2, 1, 1], [24, 48, 96, 192, 256], num_classes=CLASSES),
)
_transformer(
    "vision",
    "segformer",
    "ForSemanticSegmentation",
    lambda length: {"pixel_values": (x := _images(length, 64)), "labels": torch.randint(CLASSES, x[:, 0].shape)},
    num_labels=CLASSES,
    depths=[1] * 4,
    decoder_hidden_size=64,
)
_transformer(
    "detection",
    "yolos",
    "ForObjectDetection",
    lambda length: {"pixel_values": _images(2 * length)},
    lambda output: _classify(output.logits.flatten(0, 1)) + (output.pred_boxes - 0.3).abs().mean(),
    **_LAYERS,
    intermediate_size=520,
    image_size=[96, 128],
    num_detection_tokens=9,
    num_labels=CLASSES,
)


def _fcos() -> Subject:
    from torchvision.models.detection import FCOS, anchor_utils, fcos  # type: ignore[import-untyped]

    backbone: Any = nn.Sequential(nn.Conv2d(3, 32, 7, 4, 3), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1))
    backbone.out_channels = 64
    anchors, head = anchor_utils.AnchorGenerator(((8,),), ((1.0,),)), fcos.FCOSHead(64, 1, CLASSES, num_convs=1)
    model = FCOS(backbone, CLASSES, 96, 128, anchor_generator=anchors, head=head, score_thresh=0.0)

    def batch(length: int) -> dict[str, Any]:
        boxes = torch.tensor([[2.0, 3.0, 30.0, 41.0], [20.0, 11.0, 47.0, 52.0]])
        return {"images": list(_images(length)[:2]), "targets": [{"boxes": boxes, "labels": torch.tensor([1, 4])}] * 2}

    def loss(output: Any) -> Tensor:
        parts = output.values() if isinstance(output, dict) else (found["scores"][:5].sum() for found in output)
        return torch.stack(list(parts)).sum()

    return Subject(model, batch, loss)


ARCHITECTURES["fcos"] = Architecture("detection", "torchvision", _fcos)


def _diffuser(name: str, kind: str, model: str, extra: Callable[[int], dict[str, Any]], **settings: Any) -> None:
    def build() -> Subject:
        import diffusers

        def batch(length: int) -> dict[str, Any]:
            return {"sample": torch.randn(BATCH, 3, 16, length // 12 * 4), **extra(length)}

        sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "in_channels": 3, "out_channels": 3}
        return Subject(getattr(diffusers, model)(**sizes, **settings), batch, lambda out: out.sample.square().mean())

    ARCHITECTURES[name] = Architecture(kind, "diffusers", build)


_diffuser(
    "unet",
    "diffusion",
    "UNet2DModel",
    lambda _: {"timestep": torch.randint(1000, (BATCH,))},
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
)
_diffuser(
    "autoencoder",
    "diffusion",
    "AutoencoderKL",
    lambda _: {},
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
