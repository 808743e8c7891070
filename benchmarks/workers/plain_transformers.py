"""The shortest usual script that prints a model's first token: plain_transformers.py MODEL PROMPT"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    _, folder, prompt = sys.argv
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    messages = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]), flush=True)
