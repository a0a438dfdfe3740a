"""The tasks from Python, mostly with a model that counts: after each letter comes the next."""

import json
import shutil
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest

import serigraph

GRAPH = """
<ir_version: 10, opset_import: ["": 23]>
g (int64[B, S] input_ids, float[B, 1, P, 32] past_key_0, float[B, 1, P, 32] past_value_0)
=> (float[B, S, 32] logits, float[B, 1, T, 32] present_key_0, float[B, 1, T, 32] present_value_0) {
  x = Gather(next, input_ids)
  y, present_key_0, present_value_0 = Attention(x, x, x, , past_key_0, past_value_0)
    <is_causal = 1, q_num_heads = 1, kv_num_heads = 1>
  logits = Add(x, y)
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    model = onnx.parser.parse_model(GRAPH)
    table = 9 * np.eye(32, k=1, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "next"))
    onnx.save(model, folder / "model.onnx")
    letters = {letter: at for at, letter in enumerate(string.ascii_lowercase + ".")}
    tokenizer = {
        "model": {"type": "BPE", "vocab": letters, "merges": []},
        "decoder": {"type": "Fuse"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text('{"eos_token_id": 26, "n_positions": 64}')
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    return folder


def test_an_answer_comes_whole_or_in_pieces(folder):
    generator = serigraph.Generator(folder, threads=1, memory="64MiB")
    assert (generator.context, generator.can_chat) == (64, True)
    answer = generator.generate("tu", logprobs=True)
    assert (answer.text, answer.finish_reason, len(answer.logprobs)) == ("vwxyz", "end", 6)
    assert list(generator.stream([0, 1], max_tokens=3)) == ["c", "d", "e"]
    turns = [{"role": "user", "content": "a"}, {"role": "user", "content": "k"}]
    assert generator.tokenize(turns) == [0, 10]
    assert generator.generate(turns, stop="op").text == "lmn"
    draws = [generator.generate("a", temperature=9, seed=seed).text for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_answers_advance_together_on_any_thread_and_can_be_dropped(folder):
    generator, letters = serigraph.Generator(folder), string.ascii_lowercase
    expected = [letters[at + 1 :] for at in range(12)]
    assert [it.text for it in generator.generate_many(list(letters[:12]))] == expected
    with ThreadPoolExecutor(4) as pool:
        assert [it.text for it in pool.map(generator.generate, letters[:12])] == expected
    assert [next(generator.stream("a")) for _ in range(20)] == ["b"] * 20
    assert not generator._pieces


def test_refusals_have_their_classes(folder, tmp_path):
    generator = serigraph.Generator(folder)
    with pytest.raises(serigraph.InputError, match="empty"):
        generator.generate("")
    with pytest.raises(serigraph.InputError, match="`role` and `content`"):
        generator.generate(["a", "b"])
    with pytest.raises(serigraph.OptionsError, match="no setting `topk`"):
        generator.generate("a", topk=3)
    with pytest.raises(serigraph.OptionsError, match="`temperature` is -1"):
        generator.generate("a", temperature=-1)
    with pytest.raises(serigraph.MissingFileError):
        serigraph.Generator(tmp_path / "missing")
    with pytest.raises(serigraph.ModelError, match="no encoder"):
        serigraph.Transcriber(folder)


def test_texts_become_vectors_labels_and_ranks(folder, tmp_path):
    def opened(kind, output, node):
        graph = f"""<ir_version: 10, opset_import: ["": 17]>
        g (int64[B, S] input_ids) => (float[] {output})
        <float[3, 2] t = {{3, 4, 0, 1, 1, 0}}, int64[1] one = {{1}}>
        {{ x = Gather(t, input_ids) {node} }}"""
        own = tmp_path / kind.__name__
        own.mkdir()
        shutil.copy(folder / "tokenizer.json", own)
        onnx.save(onnx.parser.parse_model(graph), own / "model.onnx")
        return kind(own, context=4)

    embedder = opened(serigraph.Embedder, "y", "y = Identity(x)")
    with pytest.warns(UserWarning, match="200 of the texts were cut at 4"):
        vectors = embedder.embed(iter(["a", "bbbbc"] * 200))
    np.testing.assert_allclose(vectors, [[0.6, 0.8], [0, 1]] * 200, atol=1e-6)
    assert embedder.embed([]).shape == (0, 2)
    with pytest.raises(serigraph.InputError, match="one is None"):
        embedder.embed(["a", None])
    summed = "ReduceSum<keepdims = 0>(x, one)"
    classifier = opened(serigraph.Classifier, "logits", f"logits = {summed}")
    assert [it.label for it in classifier.classify(["b", "c"])] == ["LABEL_1", "LABEL_0"]
    reranker = opened(serigraph.Reranker, "logits", f"s = {summed} logits = ReduceSum(s, one)")
    assert [it.position for it in reranker.rerank("b", ["c", "a", "cc"])] == [1, 2, 0]
