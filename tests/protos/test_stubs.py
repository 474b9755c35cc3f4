from vattn.protos import generate


def test_committed_stubs_are_what_the_proto_files_give():
    stubs = generate.stubs()
    assert set(stubs) == {path for path in generate.FOLDER.rglob("*_pb2*") if path.suffix != ".pyc"}
    stale = [path.name for path, text in stubs.items() if path.read_text() != text]
    assert not stale, "Run `make protos`."
