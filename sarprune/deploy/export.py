"""From any PyTorch module to an ONNX graph with fixed shapes."""

import copy
import io
import json
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from sarprune.card import ModelCard
from sarprune.deploy.predictor import CARD_KEY
from sarprune.files import atomic
from sarprune.runtime.errors import SarpruneError


def example_input(card: ModelCard) -> Tensor:
    return torch.zeros(1, card.channels, card.imgsz, card.imgsz)


def to_onnx(
    module: nn.Module,
    example: Tensor,
    *,
    opset: int = 13,
    card: ModelCard | None = None,
    simplify: bool = True,
) -> onnx.ModelProto:
    """The FP32 graph of `module` in eval mode, each BatchNorm folded into the convolution before it."""
    module, example = copy.deepcopy(module).cpu().float().eval(), example.cpu().float()
    with torch.no_grad():
        outputs = module(example)
    names = [f"output{index}" for index in range(1 if isinstance(outputs, Tensor) else len(outputs))]
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # The newer exporter writes opset 18 whatever it is asked for, which no JetPack 4 or 5 can read.
            torch.onnx.export(
                module,
                (example,),
                file,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=opset,
                input_names=["images"],
                output_names=names,
            )
        except torch.onnx.OnnxExporterError as error:
            raise SarpruneError(f"The model has no ONNX form at opset {opset}: {error}") from None
    model = onnx.load_from_string(file.getvalue())
    if simplify:
        model = simplified(model)
    if card:
        onnx.helper.set_model_props(model, {CARD_KEY: json.dumps(card.to_dict())})
    return model


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxsim

    model, succeeded = onnxsim.simplify(model)
    if not succeeded:
        raise SarpruneError("onnxsim could not simplify the model. Try `pip install --upgrade onnxsim`.")
    return model


def export_onnx(
    module: nn.Module,
    example: Tensor,
    path: str | Path,
    *,
    opset: int = 13,
    card: ModelCard | None = None,
    simplify: bool = True,
) -> None:
    """Write `to_onnx`'s graph. With a card, `load_predictor` can open the file."""
    model = to_onnx(module, example, opset=opset, card=card, simplify=simplify)
    with atomic(Path(path)) as partial:
        partial.write_bytes(model.SerializeToString())
