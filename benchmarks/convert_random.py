"""Runs llama.cpp's converter, given as the first argument, on a model whose tokenizer is a stand-in.

transformers gives any Qwen3.5 that family's pre-tokenizer, and with other words the converter does not recognise it.
"""

import importlib
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    runpy.run_path(sys.argv[0], run_name="__main__")
