"""A folder with only vocab.txt, against transformers' own reading of it."""

import json

import pytest
from transformers import AutoTokenizer

from bigfair.core.tokenizer import load_tokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<unk>"]
WORDS += ["café", "cafe", "Café", "Cafe", "中", "文", "中文", "new", "##s", "-", "19", "covid"]
TITLE = "Café café 中文 news covid-19 [MASK] zzz"


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config.json": {"strip_accents": False}},
        {"tokenizer_config.json": {"do_lower_case": False}},
        {"tokenizer_config.json": {"do_lower_case": False, "strip_accents": True}},
        {"tokenizer_config.json": {"tokenize_chinese_chars": False}},
        {"tokenizer_config.json": {"cls_token": "<s>", "sep_token": "</s>"}},
        {"special_tokens_map.json": {"unk_token": {"content": "<unk>"}}},
        {"added_tokens.json": {"covid-19": len(WORDS)}},
        {"tokenizer_config.json": {"added_tokens_decoder": {len(WORDS): {"content": "covid-19"}}}},
    ],
)
def test_a_vocabulary_gives_transformers_tokens(tmp_path, files):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    for name, content in {"config.json": {"model_type": "bert"}, **files}.items():
        (tmp_path / name).write_text(json.dumps(content))
    expected = AutoTokenizer.from_pretrained(tmp_path, local_files_only=True)(TITLE)["input_ids"]
    assert load_tokenizer(str(tmp_path)).encode(TITLE).ids == expected


def test_unilm_takes_berts_tokenizer_from_the_dataset(tmp_path, backbone):
    (tmp_path / "config.json").write_text('{"rel_pos_bins": 32}')
    berts = load_tokenizer(str(backbone)).to_str()
    assert load_tokenizer(str(tmp_path), berts.encode()).to_str() == berts
