"""Tiny embedding models and classifiers, saved as sentence-transformers and transformers save them."""

import json

import tiny
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

LABELS = {0: "bad", 1: "fair", 2: "good"}


def built(auto_class, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return tiny.nudged(auto_class.from_config(config).eval())


def classifier(family="llama", auto_class=transformers.AutoModelForSequenceClassification, labels=LABELS):
    return built(auto_class, transformers.AutoConfig.for_model(**_settings(family) | {"id2label": labels}))


def _settings(family):
    return tiny.random_model(family).config.to_dict() | {"label2id": None}


def framing_tokenizer():
    """With BERT's frame around one text and around two, and no chat template."""
    tokenizer = tiny.byte_tokenizer(template=None, model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    return tokenizer


def bert(auto_class=transformers.AutoModel, **settings):
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return built(auto_class, transformers.BertConfig(vocab_size=tiny.VOCAB, **sizes, **settings))


def save_embedder(folder, model, pooling, dense=None, normalize=True, max_seq_length=64, **settings):
    """`dense` is a torch Linear, which Tanh follows."""
    tiny.save(folder, model, framing_tokenizer())
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalize]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds[1:], 1))]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(zip(paths, kinds, strict=True))
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 48, **pooling},
        "sentence_bert_config.json": {"max_seq_length": max_seq_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": {"query": "Ask: "}, **settings},
    }
    if dense:
        sizes = {"in_features": dense.in_features, "out_features": dense.out_features}
        files["2_Dense/config.json"] = sizes | {"bias": True, "activation_function": "torch.nn.modules.activation.Tanh"}
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    if dense:
        save_file(
            {f"linear.{name}": each for name, each in dense.state_dict().items()}, folder / "2_Dense/model.safetensors"
        )
    return folder
