"""Two real models behind real servers and clients, against transformers and sentence-transformers."""

import asyncio
import contextlib
from typing import NamedTuple

import jsonschema
import numpy as np
import openai
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.deploy.batch.support import read_rows, run, write_lines
from tests.pooling.models import assert_close, embeddings, scores
from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import HELLO, KEY, Site, in_thread, strict_json
from vattn import LLM, AsyncClient, Client, InvalidRequestError, PoolingParams
from vattn.runtime.api.routes import ROUTES
from vattn.runtime.errors import ContextLengthError

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDINGS, SCORE, RERANK = "/v1/embeddings", "/v1/score", "/v1/rerank"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "The weather is lovely today.",
    "Berlin has about 3.7 million inhabitants.",
    "  Ünïcödé, 北京 and 🙂 [SEP]\nin one text. ",
    "Berlin is well known for its museums.",
]
LONG = "Pages are mapped behind a slot as it grows. " * 60


class Reference:
    """Computes with transformers what sentence-transformers' methods of the same names do for these two models."""

    def __init__(self, name, auto):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = getattr(transformers, auto).from_pretrained(name)

    def encode(self, texts):
        if not isinstance(texts, str):
            return np.array([self.encode(text) for text in texts])
        mean = self._run(texts, max_length=256).last_hidden_state[0].mean(0)
        return (mean / mean.norm()).numpy()

    def predict(self, pairs):
        return np.array([self._run(*pair, max_length=512).logits.item() for pair in pairs])

    @torch.inference_mode()
    def _run(self, *texts, max_length):
        return self._model(**self.tokenizer(*texts, truncation=True, max_length=max_length, return_tensors="pt"))


class Model(NamedTuple):
    llm: LLM
    site: Site
    reference: Reference


@contextlib.contextmanager
def served(name, auto):
    with LLM(name, device="cpu") as llm, in_thread(llm) as site:
        yield Model(llm, site, Reference(name, auto))


@pytest.fixture(scope="module")
def embedder():
    with served(EMBEDDER, "AutoModel") as model:
        yield model


@pytest.fixture(scope="module")
def reranker():
    with served(RERANKER, "AutoModelForSequenceClassification") as model:
        yield model


@pytest.fixture(scope="module")
def vectors(embedder):
    return embedder.reference.encode(TEXTS)


@pytest.fixture(scope="module")
def logits(reranker):
    return reranker.reference.predict([(QUERY, text) for text in TEXTS])


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])  # By default, the client asks for base64.
def test_openais_client_gets_the_models_embeddings(embedder, vectors, options):
    token_ids = embedder.reference.tokenizer(TEXTS)["input_ids"]
    for inputs, count in [(TEXTS, 4), (token_ids, 4), (TEXTS[0], 1), (token_ids[0], 1)]:
        response = embedder.site.openai().embeddings.create(model="second", input=inputs, **options)
        assert_close([each.embedding for each in response.data], vectors[:count])
        assert [(each.index, each.object) for each in response.data] == [(n, "embedding") for n in range(count)]
        assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, token_ids[:count]))
        assert (response.model, response.object) == ("first", "list")


def test_both_models_agree_with_sentence_transformers(embedder, reranker):
    peer, texts = pytest.importorskip("sentence_transformers"), [*TEXTS, LONG]
    cut = {"truncate_prompt_tokens": -1}
    data = embedder.site.openai().embeddings.create(model="first", input=texts, extra_body=cut).data
    assert_close([each.embedding for each in data], peer.SentenceTransformer(EMBEDDER, device="cpu").encode(texts))
    body = {"queries": QUERY, "documents": texts} | cut
    data = reranker.site.openai().post("/score", body=body, cast_to=object)["data"]
    expected = peer.CrossEncoder(RERANKER, device="cpu").predict([(QUERY, text) for text in texts])
    assert_close([each["score"] for each in data], expected)


def test_langchain_gets_the_embeddings_too(embedder, vectors):
    langchain, url = pytest.importorskip("langchain_openai"), f"{embedder.site.url}/v1"
    client = langchain.OpenAIEmbeddings(model="first", base_url=url, api_key=KEY, check_embedding_ctx_length=False)
    assert_close(client.embed_documents(TEXTS), vectors)
    assert_close(client.embed_query(TEXTS[1]), vectors[1])


def test_a_text_over_the_checkpoints_limit_is_refused_unless_it_may_be_cut(embedder):
    create = embedder.site.openai().embeddings.create
    with pytest.raises(openai.BadRequestError, match=r"Prompt 1: .* 256 tokens, but the input has 602") as refusal:
        create(model="first", input=["Short.", LONG])
    assert refusal.value.code == "context_length_exceeded"
    response = create(model="first", input=["", LONG], extra_body={"truncate_prompt_tokens": -1})
    assert_close([each.embedding for each in response.data], embedder.reference.encode(["", LONG]))
    end = embedder.site.ok(EMBEDDINGS, {"input": "a b c d", "truncate_prompt_tokens": 4, "truncation_side": "left"})
    assert_close(end["data"][0]["embedding"], embedder.reference.encode("c d"))


def test_score_gives_the_cross_encoders_scores_under_each_of_vllms_names(reranker, logits):
    for names in [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]:
        body = dict(zip(names, (QUERY, TEXTS), strict=True))
        data = reranker.site.openai().post("/score", body=body, cast_to=object)["data"]
        assert_close([each["score"] for each in data], logits)
        assert [(each["index"], each["object"]) for each in data] == [(n, "score") for n in range(4)]
    pairs = [(QUERY, LONG), (LONG, TEXTS[0])]
    body = {"queries": [QUERY, LONG], "documents": [LONG, TEXTS[0]], "truncate_prompt_tokens": -1}
    assert_close(
        [each["score"] for each in reranker.site.ok("/score", body)["data"]], reranker.reference.predict(pairs)
    )


@pytest.mark.parametrize("path", [RERANK, "/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(reranker, logits, path):
    results = reranker.site.ok(path, {"query": QUERY, "documents": TEXTS, "top_n": 2})["results"]
    assert [(each["index"], each["document"]) for each in results] == [(n, {"text": TEXTS[n]}) for n in (1, 3)]
    assert_close([each["relevance_score"] for each in results], logits[[1, 3]])
    body = {"query": QUERY, "documents": [{"text": each} for each in TEXTS], "return_documents": False}
    results = reranker.site.ok(path, body)["results"]
    assert [(each["index"], "document" in each) for each in results] == [(n, False) for n in np.argsort(-logits)]


def test_an_embedding_model_scores_by_cosine_similarity(embedder, vectors):
    data = embedder.site.ok(SCORE, {"queries": QUERY, "documents": TEXTS})["data"]
    assert_close([each["score"] for each in data], vectors @ embedder.reference.encode(QUERY))


def test_a_route_that_the_model_cannot_serve_says_so(embedder, reranker, tiny):
    assert "cross-encoder" in reranker.site.refusal(EMBEDDINGS, {"input": "a"})
    assert "Use /v1/rerank" in reranker.site.refusal("/v1/completions", {"prompt": "a"})
    assert "Use /v1/embeddings" in embedder.site.refusal("/v1/chat/completions", {"messages": HELLO})
    assert "Use /v1/embeddings" in embedder.site.refusal("/v1/responses", {"input": "a"})
    status, data = embedder.site.send("/v1/messages", {"messages": HELLO, "max_tokens": 5})
    assert (status, b"Use /v1/embeddings" in data) == (400, True)
    with LLM(tiny, device="cpu") as llm, in_thread(llm) as site:
        for path in (EMBEDDINGS, SCORE, RERANK):
            assert "This model generates text" in site.refusal(path, ROUTES[path].body.examples[0])


def test_an_engine_with_no_cache_has_metrics_and_a_status(embedder):
    embedder.llm.embed("a")
    assert embedder.site.metric("prompt_tokens_total") > 0
    assert embedder.site.metric("kv_cache_ceiling_bytes") == 0
    assert embedder.site.ok("/status")["engines"]["0"]["slots"] == []


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (EMBEDDINGS, {}, "input is required"),
        (EMBEDDINGS, {"input": []}, "input must not be an empty list"),
        (EMBEDDINGS, {"input": [[]]}, "The input is empty"),
        (EMBEDDINGS, {"input": ["a", 5]}, "In input: Prompt 1: An input must be text or a list of token ids"),
        (EMBEDDINGS, {"input": [5, 99999]}, "99999, which is not a token id"),
        (EMBEDDINGS, {"input": "a", "dimensions": 64}, "is_matryoshka"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "bytes"}, "must be float or base64"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype is not supported"),
        (EMBEDDINGS, {"messages": HELLO}, "messages is not supported"),
        (EMBEDDINGS, {"input": ["a"] * 4}, "--max-prompts"),
        (EMBEDDINGS, {"input": ["a"] * 3}, "--max-response-size"),
        (EMBEDDINGS, {"input": "a " * 100}, "--max-call-tokens"),
        (SCORE, {"queries": "a", "text_2": "b"}, "The body has queries, text_2"),
        (SCORE, {"queries": LONG, "documents": "b"}, "In the queries: This model's maximum context length"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents[0] must be text"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause(limited, path, body, message):
    assert message in limited.refusal(path, body)


@pytest.fixture(scope="module")
def limited(embedder):
    with in_thread(embedder.llm, max_prompts=3, max_response_size=20_000, max_call_tokens=100) as site:
        yield site


VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 5, 384, 0.5, 2**31, 10**400, "", "left", "base64", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "prompt"]), inner, max_size=1),
    max_leaves=4,
)


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from([EMBEDDINGS, SCORE, RERANK]), st.booleans(), st.data())
def test_any_json_gets_a_response_of_the_routes_schema_or_a_refusal(embedder, reranker, path, is_cross, data):
    route = ROUTES[path]
    change = {data.draw(st.sampled_from(sorted(route.body.model_fields))): data.draw(VALUES)}
    status, text = (reranker if is_cross else embedder).site.send(path, route.body.examples[0] | change)
    assert status in (200, 400, 404), text
    schema = route.response_schema if status == 200 else route.errors.schema
    jsonschema.Draft202012Validator(schema.model_json_schema()).validate(strict_json(text))


def test_the_grpc_clients_give_llms_results(embedder, reranker, vectors, logits):
    with serve(embedder.llm) as server, Client(server.address) as client:
        results = client.embed(TEXTS)
        assert_close(embeddings(results), vectors)
        assert [each.prompt_token_ids for each in results] == embedder.reference.tokenizer(TEXTS)["input_ids"]
        raw = {"pooling_params": PoolingParams(use_activation=False), "truncate_prompt_tokens": 3}
        assert client.embed([5, 6, 7, 8], **raw)[0].outputs == embedder.llm.embed([5, 6, 7], **raw)[0].outputs
        with pytest.raises(ContextLengthError):
            client.embed(LONG)
        with pytest.raises(InvalidRequestError, match="generates no text"):
            client.generate("a")

    async def score(address):
        async with AsyncClient(address) as client:
            return await client.score(QUERY, TEXTS)

    with serve(reranker.llm) as server:
        results = asyncio.run(score(server.address))
    assert_close(scores(results), logits)
    assert results[0].prompt_token_ids == reranker.reference.tokenizer(QUERY, TEXTS[0])["input_ids"]


def test_a_batch_job_embeds_scores_and_reranks(tmp_path, vectors):
    lines = [
        {"url": EMBEDDINGS, "body": {"input": TEXTS}},
        {"url": SCORE, "body": {"queries": TEXTS[1], "documents": TEXTS}},
        {"url": RERANK, "body": {"query": TEXTS[1], "documents": TEXTS, "top_n": 2}},
        {"url": EMBEDDINGS, "body": {"input": LONG}},
    ]
    run(EMBEDDER, write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", seed=0)
    embedded, scored, ranked, refused = (row["response"]["body"] for row in read_rows(tmp_path / "out.jsonl"))
    assert_close([each["embedding"] for each in embedded["data"]], vectors)
    assert_close([each["score"] for each in scored["data"]], vectors @ vectors[1])
    assert [each["index"] for each in ranked["results"]] == [1, 3]
    assert refused["error"]["code"] == "context_length_exceeded"
