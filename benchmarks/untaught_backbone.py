"""Writes a tiny BERT with random weights: a backbone that must be tuned to be of any use.

python benchmarks/untaught_backbone.py FOLDER
"""

import sys

import torch
from transformers import BertConfig, BertModel

from bigfair.core.tokenizer import load_tokenizer

if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = BertModel(BertConfig(num_hidden_layers=1, **sizes))
    # Random ones would drown the words, and the first few hundred steps would learn nothing.
    torch.nn.init.zeros_(model.embeddings.position_embeddings.weight)
    torch.nn.init.zeros_(model.embeddings.token_type_embeddings.weight)
    model.save_pretrained(sys.argv[1])
    load_tokenizer("google-bert/bert-base-uncased").save(f"{sys.argv[1]}/tokenizer.json")
