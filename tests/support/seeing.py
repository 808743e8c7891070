"""Tiny image-text checkpoints with their processors, and drawn images."""

import tiny
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

# Like LLaVA's, it has no BOS and drops content that is a plain string.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}MARK{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def drawn(colour, size=(24, 16), shape="ellipse"):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)([size[0] // 4, size[1] // 4, size[0] * 3 // 4, size[1] * 3 // 4], fill=colour)
    return image


def tiny_processor(family):
    tokenizer = tiny.byte_tokenizer(adds_bos=True, template=None)
    if family == "llava":
        tokenizer.add_tokens(["<image>"], special_tokens=True)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        sizes = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        processor = transformers.LlavaProcessor(images, tokenizer, **sizes)
    elif family == "gemma3":
        marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        tokenizer = tiny.byte_tokenizer(adds_bos=True, template=None, extra_special_tokens=marks)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    else:
        images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    processor.chat_template = TEMPLATE.replace("MARK", str(processor.image_token))
    return processor


def save_seeing_model(folder, family):
    processor = tiny_processor(family)
    text, image_id = {"vocab_size": len(processor.tokenizer)}, processor.image_token_id
    if family == "gemma3":
        settings = {"image_token_index": processor.tokenizer.image_token_id, "mm_tokens_per_image": 4}
        model = tiny.random_image_text_model(family, "gemma3_text", text | {"head_dim": 16}, **settings)
    else:
        settings = (
            {"image_token_index": image_id} if family == "llava" else {"image_token_id": image_id, "pad_token_id": 1}
        )
        model = tiny.random_image_text_model(family, text_settings=text, **settings)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def oracle_inputs(processor, messages, images):
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    adds = not text.startswith(processor.tokenizer.bos_token)
    return processor(text=text, images=[images] if images else None, add_special_tokens=adds, return_tensors="pt")


def assert_like_transformers(model, inputs, response):
    """The same prompt, the same greedy tokens and the same logprobs as `generate`."""
    (choice,) = response.choices
    assert response.prompt_token_ids == inputs["input_ids"][0].tolist()
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.no_grad():
        output = model.generate(**inputs, max_new_tokens=len(choice.token_ids), **settings)
    assert choice.token_ids == output.sequences[0, len(response.prompt_token_ids) :].tolist()
    for logits, entry in zip(output.logits, choice.logprobs.content, strict=True):
        assert abs(logits[0].log_softmax(-1)[entry.token_id] - entry.logprob) < 1e-3


def asking(*parts):
    """A user's message as transformers takes it, and its images."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    return [{"role": "user", "content": content}], [part for part in parts if not isinstance(part, str)]
