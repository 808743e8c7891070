"""Quantises a model with each format's own tool. A writer saves a folder, and returns the tool's dequantised weights.

These need auto-round, bitsandbytes, compressed-tensors and gptqmodel, some of which patch transformers as they
are imported. So the tests read what `run.py` has recorded of them. Set HF_HUB_OFFLINE=1, or they fetch kernels.
"""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file


def _load(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, use_kernels=False, **options)


def _linears(model):
    return {
        name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear) and "layers" in name
    }


def _of_module(tensors, name):
    return {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}


def _by_module(source, folder, settings, pack):
    model, values = _load(source), {}
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, linear in _linears(model).items():
        packed, values[name] = pack(linear)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": each.contiguous() for key, each in packed.items()}
    shutil.move(folder / "model.safetensors", folder / "floats")
    save_file(tensors, folder / "model.safetensors")
    (folder / "floats").unlink()
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return values


def fp8(source, folder, group, blocks):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize, _dequantize_fp8_weight

    block = [2 * group, 2 * group] if blocks else None
    config = transformers.FineGrainedFP8Config(weight_block_size=block)

    def pack(linear):
        (outputs, inputs), side = linear.weight.shape, 2 * group if blocks else 1
        padded = torch.nn.functional.pad(linear.weight.data, (0, -inputs % side, 0, -outputs % side))
        made = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": padded})
        weight, scales = made["x.weight"][:outputs, :inputs], made["x.weight_scale_inv"]
        scales = scales if blocks else scales.squeeze()
        return {"weight": weight, "weight_scale_inv": scales}, _dequantize_fp8_weight(
            weight, scales, block, torch.float32
        )

    return _by_module(source, folder, config.to_dict(), pack)


def compressed(source, folder, group, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = _load(source), quantization.preset_name_to_scheme(preset, ["Linear"])
    sizes = {"group_size": group} if scheme.weights.group_size == 128 else {}
    sizes |= {"block_structure": [2 * group, 2 * group]} if scheme.weights.block_structure else {}
    scheme.weights = args = scheme.weights.model_copy(update=sizes | changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*v_proj"])
    quantization.apply_quantization_config(model, config)
    linears = {name: each for name, each in _linears(model).items() if hasattr(each, "weight_scale")}
    for linear in linears.values():
        weight = linear.weight.data
        if args.actorder == "group":
            order = torch.randperm(weight.shape[1])
            linear.weight_g_idx.data, weight = (order.argsort() // args.group_size).int(), weight[:, order]
        block = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "group": (1, args.group_size)}
        pool = partial(torch.max_pool2d, kernel_size=args.block_structure or block[args.strategy], ceil_mode=True)
        scale, zero = calculate_qparams(-pool(-weight[None])[0], pool(weight[None])[0], args)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        linear.weight_zero_point.data = zero.view_as(linear.weight_zero_point)
        if hasattr(linear, "input_scale"):
            linear.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    reader, values = BaseCompressor.get_value_from_registry(compressor.quantization_config.format), {}
    tensors = load_file(folder / "model.safetensors")
    for name in linears:
        own = _of_module(tensors, name)
        own["weight_scale"] = own["weight_scale"].float() if own["weight_scale"].itemsize > 1 else own["weight_scale"]
        if args.actorder == "group":  # which needs a release before its removal, such as 0.13
            values[name] = reader().decompress_weight(own, args)
        else:
            values[name] = reader.decompress(own, scheme)["weight"].float()
    return values


def bitsandbytes(source, folder, group, **settings):
    import bitsandbytes as bnb

    model, values = _load(source, quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"), {}
    model.save_pretrained(folder)
    for name, linear in _linears(model).items():
        if state := getattr(linear.weight, "quant_state", None):
            state.dtype = torch.float32
            values[name] = bnb.functional.dequantize_4bit(linear.weight.data, state)
        else:
            values[name] = bnb.functional.int8_vectorwise_dequant(linear.weight.data, linear.weight.SCB)
    return values


def _ranges(weight, groups, bits, symmetric):
    """Each group's scale and zero, by GPTQModel's rule."""
    from gptqmodel import QuantizeConfig
    from gptqmodel.quantization.quantizer import Quantizer

    quantizer, scales, zeros = Quantizer(QuantizeConfig(bits=bits, sym=symmetric, offload_to_disk=False)), [], []
    quantizer.configure(perchannel=True)
    for group in groups.unique():
        quantizer.find_params(weight[:, groups == group].float(), weight=True)
        scales.append(quantizer.scale.half().float())
        zeros.append(quantizer.zero)
    return torch.cat(scales, 1), torch.cat(zeros, 1)


def gptqmodel(source, folder, group, bits, layout, symmetric=False, ordered=False, groups=2):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    scheme = {"bits": bits, "group_size": groups * group or -1, "sym": symmetric, "desc_act": ordered}

    def pack(linear):
        outputs, inputs = linear.weight.shape
        if not symmetric:  # a row with no negative weight has a zero of 0, which version 1 cannot hold in its field
            linear.weight.data[3].abs_()
        g_idx = ((torch.randperm if ordered else torch.arange)(inputs) // (groups * group or inputs)).int()
        packed = TorchLinear(**scheme, in_features=inputs, out_features=outputs, bias=False, pack_dtype=torch.int32)
        packed.pack(linear.float(), *_ranges(linear.weight.data, g_idx, bits, symmetric), g_idx)
        packed.post_init()
        tensors = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
        packed.scales = packed.scales.float()
        values = packed.dequantize_weight().T
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return tensors | {"qzeros": packed.qzeros}, values

    config = QuantizeConfig(**scheme, format=layout, offload_to_disk=False)
    return _by_module(source, folder, config.to_dict(), pack)


def gptqmodel_awq(source, folder, group, bits):
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization.awq.utils import packing_utils

    scheme = {"bits": bits, "group_size": group, "sym": False, "desc_act": False}

    def pack(linear):
        outputs, inputs = linear.weight.shape
        packed = AwqTorchLinear(**scheme, in_features=inputs, out_features=outputs, bias=False, pack_dtype=torch.int32)
        scales, zeros = _ranges(linear.weight.data, torch.arange(inputs) // group, bits, False)
        low, high = ((scales * (level - zeros)).repeat_interleave(group, 1) for level in (0, 2**bits - 1))
        linear.float().weight.data.clamp_(low, high)
        packed.pack(linear, scales, zeros)
        words = packed.qweight, packed.qzeros
        values = packing_utils.dequantize_gemm(*words, packed.scales.float(), bits, group).T
        return dict(zip(("qweight", "qzeros", "scales"), (*words, packed.scales), strict=True)), values

    settings = scheme | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    return _by_module(source, folder, settings | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}, pack)


def auto_round(source, folder, group, layout, **scheme):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    tool = AutoRound(str(source), iters=0, disable_opt_rtn=True, group_size=group, device_map="cpu", **scheme)
    tool.quantize_and_save(str(folder / "made"), format=layout)
    for file in [each for each in (folder / "made").rglob("*") if each.is_file()]:
        shutil.move(file, folder / file.name)
    tensors, values = {}, {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = settings.get("packing_format", layout)
    for name, linear in _linears(_load(source)).items():
        own = _of_module(tensors, name)
        own["scales"], bits = own["scales"].float(), 32 * own["qzeros"].shape[1] // linear.out_features
        if "awq" in packing:
            values[name] = dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], bits, group).T
            continue
        kind = qlinear_torch_zp if packing.endswith("auto_gptq") else qlinear_torch
        packed = kind.QuantLinear(bits, group, linear.in_features, linear.out_features, False).float()
        packed.load_state_dict(own, strict=False)
        values[name] = packed(torch.eye(linear.in_features)).T
    return values


_FOUR_BITS = partial(bitsandbytes, load_in_4bit=True)
WRITERS = {
    "fp8-blocks": partial(fp8, blocks=True),
    "fp8-tensor": partial(fp8, blocks=False),
    "compressed-fp8-blocks": partial(compressed, preset="FP8_BLOCK"),
    "compressed-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "compressed-fp8-tensor": partial(compressed, preset="FP8"),
    "compressed-w8a8": partial(compressed, preset="W8A8"),
    "compressed-w8a8-asymmetric": partial(compressed, preset="W8A8", symmetric=False),
    "compressed-w8a16": partial(compressed, preset="W8A16"),
    "compressed-w4a16": partial(compressed, preset="W4A16"),
    "compressed-w4a16-asymmetric": partial(compressed, preset="W4A16_ASYM"),
    "compressed-w4a16-ordered": partial(compressed, preset="W4A16_ASYM", actorder="group"),
    "compressed-mxfp4": partial(compressed, preset="MXFP4A16"),
    "bitsandbytes-nf4": partial(_FOUR_BITS, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "bitsandbytes-fp4": partial(_FOUR_BITS, bnb_4bit_quant_type="fp4", bnb_4bit_quant_storage="bfloat16"),
    "bitsandbytes-int8": partial(bitsandbytes, load_in_8bit=True),
    "gptq-4-ordered": partial(gptqmodel, bits=4, layout="gptq", ordered=True),
    "gptq-4-v2": partial(gptqmodel, bits=4, layout="gptq_v2"),
    "gptq-8-channel": partial(gptqmodel, bits=8, layout="gptq", groups=0),
    "awq-8-gptqmodel": partial(gptqmodel_awq, bits=8),
    "gptq-4-mixed": partial(auto_round, layout="auto_gptq", bits=4, layer_config={"k_proj": {"bits": 8}}),
    "awq-4": partial(auto_round, layout="auto_awq", bits=4, sym=False),
    "auto-round-4": partial(auto_round, layout="auto_round", bits=4),
    "auto-round-4-asymmetric": partial(auto_round, layout="auto_round", bits=4, sym=False),
}
