"""What a checkpoint's files and the flags make of a model. No weights are needed."""

import pytest

from tests.pooling.models import ENCODER, add_modules, write_json
from tests.support import TINY
from vattn import ConfigError
from vattn.cli.dry_run import report
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import check_settings_for_model

BERT = ENCODER | {"model_type": "bert", "architectures": ["BertModel"]}
CROSS = BERT | {"architectures": ["BertForSequenceClassification"]}
QWEN = TINY | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
POOLING, TRANSFORMER, MODEL = "1_Pooling/config.json", "sentence_bert_config.json", "config_sentence_transformers.json"


def read(folder, config_json, modules=(), files=None, **settings):
    write_json(folder / "config.json", config_json)
    if modules:
        add_modules(folder, *modules)
    for name, value in (files or {}).items():
        write_json(folder / name, value)
    config = EngineConfig.of(folder, **settings)
    check_settings_for_model(config, model := config.read_model())
    return model.pooling


@pytest.mark.parametrize(
    ("config", "modules", "files", "settings", "expected"),
    [
        (BERT, (), {}, {}, {"pooling_type": "CLS", "use_activation": True, "max_length": 512}),
        (BERT, ["MEAN"], {TRANSFORMER: {"max_seq_length": 99}}, {}, {"use_activation": False, "max_length": 99}),
        (BERT, ["MEAN"], {"tokenizer_config.json": {"model_max_length": 1e30}}, {}, {"max_length": 512}),
        (BERT, ["CLS"], {POOLING: {"pooling_mode": "mean"}}, {}, {"pooling_type": "MEAN"}),
        (BERT, ["CLS"], {MODEL: {"truncate_dim": 8}}, {}, {"dimensions": 8, "allowed_dimensions": (8, 128)}),
        (BERT | {"matryoshka_dimensions": [32]}, (), {}, {}, {"allowed_dimensions": (32, 128)}),
        (BERT, ["CLS", "Normalize"], {}, {"pooler_config": '{"normalize": false}'}, {"use_activation": False}),
        (QWEN, ["LAST"], {}, {"pooler_config": {"seq_pooling_type": "MEAN"}}, {"pooling_type": "MEAN"}),
        (QWEN, (), {}, {"runner": "pooling"}, {"pooling_type": "LAST", "use_activation": True}),
        (CROSS, (), {}, {}, {"is_cross_encoder": True, "has_sigmoid": True}),
        (CROSS, (), {MODEL: {"activation_fn": "torch.nn.modules.linear.Identity"}}, {}, {"has_sigmoid": False}),
        (CROSS | {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}, (), {}, {}, {"has_sigmoid": False}),
        (CROSS, (), {}, {"convert": "embed"}, {"is_cross_encoder": False, "dimensions": 128}),
    ],
)
def test_pooling_comes_from_the_flags_and_then_from_the_files(tmp_path, config, modules, files, settings, expected):
    pooling = read(tmp_path, config, modules, files, **settings)
    assert {name: getattr(pooling, name) for name in expected} == expected


def test_a_decoder_generates_unless_it_has_a_pooling_module(tmp_path):
    reranker = [{"type": f"sentence_transformers.{kind}", "path": ""} for kind in ("Transformer", "LogitScore")]
    assert read(tmp_path, QWEN) is None
    assert read(tmp_path, QWEN, files={"modules.json": reranker}) is None
    assert read(tmp_path, QWEN, ["LAST", "Dense"], runner="generate") is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_files_may_have_a_bom_and_windows_line_ends(tmp_path, encoding):
    clean = read(tmp_path, BERT, ["MEAN", "Normalize"], {TRANSFORMER: {"max_seq_length": 99}})
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(path.read_text().replace(", ", ",\r\n").encode(encoding))
    assert EngineConfig(str(tmp_path)).read_model().pooling == clean


PROMPTED = {MODEL: {"prompts": {"query": "query: "}, "default_prompt_name": "query"}}


@pytest.mark.parametrize(
    ("config", "modules", "files", "settings", "message"),
    [
        (BERT, ["CLS", "Dense", "Normalize"], {}, {}, "modules Transformer, Pooling, Dense, Normalize"),
        (BERT, ["CLS", "Normalize"], {"2_Normalize/config.json": {"module_input_name": "x"}}, {}, "Normalize module"),
        (BERT, (), {"modules.json": [{"type": "custom.Transformer", "path": ""}]}, {}, "modules custom.Transformer"),
        (BERT, (), {"modules.json": [1]}, {}, "modules.json must hold a JSON list"),
        (BERT, ["CLS"], {POOLING: {"pooling_mode_max_tokens": True}}, {}, "pools by max_tokens"),
        (BERT, ["CLS"], {POOLING: {"pooling_mode": ["cls", "mean"]}}, {}, "pools by cls and mean"),
        (BERT, ["CLS"], {POOLING: {"include_prompt": False}, **PROMPTED}, {}, "default prompt that is not pooled"),
        (BERT, ["CLS"], {MODEL: {"default_prompt_name": "query"}}, {}, "no such prompt"),
        (BERT, ["CLS"], {TRANSFORMER: {"modality_config": {"message": {}}}}, {}, "modality_config"),
        (BERT, ["CLS"], {TRANSFORMER: {"max_seq_length": "long"}}, {}, "max_seq_length"),
        (BERT | {"position_embedding_type": "alibi"}, (), {}, {}, "position_embedding_type of 'alibi'"),
        (BERT | {"hidden_size": None}, (), {}, {}, "hidden_size of None"),
        (BERT | {"auto_map": {"AutoModel": "own.Model"}}, (), {}, {}, "its own Python code"),
        (BERT, (), {}, {"runner": "generate"}, "cannot generate"),
        (BERT, (), {}, {"quantization": "fp8"}, "only unquantised"),
        (BERT, (), {}, {"max_num_batched_tokens": 511}, r"at least --max-model-len \(512\)"),
        (BERT, (), {}, {"pooler_config": {"pooling_type": "ALL"}}, "must be CLS, MEAN or LAST"),
        (BERT, (), {}, {"pooler_config": {"max_embed_len": 9}}, "and not max_embed_len"),
        (BERT, (), {}, {"pooler_config": {"dimensions": 129}}, "from 1 to 128"),
        (CROSS | {"id2label": {0: "no", 1: "yes"}}, (), {}, {}, "classifier with 2 labels"),
        (CROSS, (), {MODEL: {"activation_fn": "torch.nn.Tanh"}}, {}, "through torch.nn.Tanh"),
        (QWEN | {"is_causal": False}, ["LAST"], {}, {}, "not causal"),
        (QWEN, ["CLS"], {}, {}, "cannot be CLS"),
        (QWEN, (), {}, {"pooler_config": {"pooling_type": "LAST"}}, "Add --runner pooling"),
    ],
)
def test_what_cannot_be_applied_is_refused(tmp_path, config, modules, files, settings, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, config, modules, files, **settings)


def test_a_dry_run_describes_an_encoder(tmp_path):
    read(tmp_path, BERT, ["MEAN"])
    text = report(EngineConfig(str(tmp_path)), {})
    assert all(part in text for part in ("MEAN, giving 128 dimensions", "none, since the model is an encoder"))
