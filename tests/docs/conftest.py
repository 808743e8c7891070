import json
import shutil

import pooling_models
import pytest
import tiny
import transformers
from seeing import drawn, save_seeing_model

TEXT_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-360M",
    "openai-community/gpt2",
]
QUESTION = {"question": "Why?", "answer": "#### 7"}
FILES = {
    "questions.csv": "question\nWhy?\nHow?\n",
    "gsm8k.jsonl": json.dumps(QUESTION),
    "pairs.jsonl": json.dumps({"context": "good", "continuation": " night"}),
    "texts.csv": "article\nThe river is blue.\n",
    "book.txt": "The river is blue.",
}


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """Tiny models, in folders named as the hub's are. A folder comes before a hub id."""
    root, model = tmp_path_factory.mktemp("stand-ins"), tiny.random_model(max_position_embeddings=1024)
    for name in TEXT_MODELS:
        tiny.save(root / name, model)
    save_seeing_model(root / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    embedder = root / "sentence-transformers/all-MiniLM-L6-v2"
    pooling_models.save_embedder(embedder, pooling_models.bert(), {"pooling_mode_mean_tokens": True})
    ranker = pooling_models.bert(transformers.AutoModelForSequenceClassification, num_labels=1)
    tiny.save(root / "cross-encoder/ms-marco-MiniLM-L6-v2", ranker, pooling_models.framing_tokenizer())
    for name, text in FILES.items():
        (root / name).write_text(text)
    for name in ("chart.png", "a.png", "b.jpg"):
        drawn("red").save(root / name)
    return root


@pytest.fixture
def readers_folder(stand_ins, tmp_path, monkeypatch):
    """The working directory has the models and files that the examples name."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader"))
