"""The benchmark models, fetched or exported on first use: `python -m benchmarks.models NAME...`."""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
DEFAULT_FOLDER = Path("models")


@dataclass(frozen=True)
class Model:
    create: Callable[[Path], object]
    feeds: Callable[..., Feeds]
    sizes: tuple[tuple[int, ...], ...]  # arguments of `feeds`; the first is the usual size
    is_quantized: bool = False


def _text(batch: int, length: int, *more: str) -> Feeds:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    zeros = {name: np.zeros_like(ids) for name in more}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **zeros}


def _sentences(batch: int, length: int) -> Feeds:
    return _text(batch, length, "token_type_ids")


def _noise(name: str, *shape: int) -> Feeds:
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def _images(batch: int, name: str = "pixel_values") -> Feeds:
    return _noise(name, batch, 3, 224, 224)


def _phonemes(length: int) -> Feeds:
    ids = np.random.default_rng(0).integers(14, 120, (1, length))
    without_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([length]), "scales": without_noise}


def _download(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def _pretrained(kind: str, repository: str, **config: object) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(repository, **config)


def _mobilenet() -> Any:
    """Seeded weights, with statistics wide enough to reach ReLU6's upper bound."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    network = transformers.MobileNetV2ForImageClassification(config).train()
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 1.0, 2.0)
            torch.nn.init.uniform_(layer.bias, 0.5, 2.5)
    with torch.no_grad():
        network(torch.randn(8, 3, 224, 224))
    return network


def _export(load: Callable[[], Any], example: Feeds, opset: int | None, path: Path) -> None:
    """With the TorchScript exporter at `opset`, or with dynamo for None."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = load()

        def forward(self, *inputs: Any) -> Any:
            return self.network(**dict(zip(example, inputs)))[0]

    axes = {
        name: {0: "batch", 1: "sequence"} if array.ndim == 2 else {0: "batch"}
        for name, array in example.items()
    }
    dynamic = {"dynamic_axes": axes} if opset else {"dynamic_shapes": (tuple(axes.values()),)}
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(map(torch.from_numpy, example.values())),
        str(path),
        input_names=list(example),
        dynamo=opset is None,
        opset_version=opset,
        external_data=False,
        **dynamic,
    )


def _exported(
    load: Callable[[], Any], feeds: Callable[..., Feeds], opset: int | None, *sizes: tuple[int, ...]
) -> Model:
    return Model(lambda path: _export(load, feeds(*sizes[-1]), opset, path), feeds, sizes)


def _quantize(base: str, is_static: bool, path: Path) -> None:
    """With ONNX Runtime's quantizer: dynamically, or as QDQ groups with per-channel scales."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(fetch(base, path.parent.parent))
    if not is_static:
        return quantization.quantize_dynamic(model, path)
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    samples = iter([MODELS[base].feeds(4)])
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    unsigned = quantization.QuantType.QUInt8
    return quantization.quantize_static(
        model, path, reader, per_channel=True, activation_type=unsigned
    )


def _light(name: str) -> Model:
    import onnx

    source = Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"

    def feeds(batch: int) -> Feeds:
        graph = onnx.load(source).graph
        (data,) = {value.name for value in graph.input} - {t.name for t in graph.initializer}
        return _images(batch, data)

    return Model(partial(shutil.copyfile, source), feeds, ((1,),))


_CLASSIFIER = "AutoModelForImageClassification"
_IMAGE_SIZES, _TEXT_SIZES = ((1,), (10,)), ((1, 128), (1, 512), (10, 128))
_FROM_BOTH_EXPORTERS = {
    "resnet50": (partial(_pretrained, _CLASSIFIER, "microsoft/resnet-50"), _images, _IMAGE_SIZES),
    "distilbert": (
        partial(_pretrained, "AutoModel", "distilbert/distilbert-base-uncased"),
        _text,
        _TEXT_SIZES,
    ),
    "distilgpt2": (
        partial(_pretrained, "AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
        _text,
        _TEXT_SIZES,
    ),
}
_LIGHT = """bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19
zfnet512"""
_PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

MODELS = {
    "mobilenetv2_12": _exported(_mobilenet, _images, 12, *_IMAGE_SIZES),
    "minilm": Model(
        partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), _sentences, _TEXT_SIZES
    ),
    **{
        f"{name}_{exporter}": _exported(load, feeds, opset, *sizes)
        for name, (load, feeds, sizes) in _FROM_BOTH_EXPORTERS.items()
        for exporter, opset in (("dynamo", None), ("legacy", 17))
    },
    "vit_base": _exported(
        partial(_pretrained, _CLASSIFIER, "google/vit-base-patch16-224"), _images, None, (1,), (2,)
    ),
    "wav2vec2_base": _exported(
        partial(_pretrained, "AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        partial(_noise, "input_values"),
        17,
        (1, 48000),
        (2, 16000),
    ),
    "piper": Model(partial(_download, "rhasspy/piper-voices", _PIPER), _phonemes, ((128,), (37,))),
    **{f"light_{name}": _light(name) for name in _LIGHT.split()},
}
MODELS |= {
    name: Model(
        partial(_quantize, base, name.endswith("_qdq")),
        MODELS[base].feeds,
        MODELS[base].sizes[:1],
        is_quantized=True,
    )
    for name, base in {
        "minilm_int8": "minilm",
        "distilbert_int8": "distilbert_legacy",
        "resnet50_qdq": "resnet50_legacy",
        "mobilenetv2_qdq": "mobilenetv2_12",
        "vit_base_int8": "vit_base",
    }.items()
}


def fetch(name: str, folder: Path) -> Path:
    path = folder / name / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name].create(unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def parser(description: str | None, default: list[str]) -> argparse.ArgumentParser:
    """A command line that takes models' names and the folder that caches them."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("names", nargs="*", default=default, help=", ".join(MODELS))
    result.add_argument("--dir", type=Path, default=DEFAULT_FOLDER, help="where models are kept")
    return result


if __name__ == "__main__":
    arguments = parser(__doc__, list(MODELS)).parse_args()
    for model in arguments.names:
        print(fetch(model, arguments.dir))
