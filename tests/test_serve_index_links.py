"""Citation links of an index that is searched over HTTP."""

from serving import serve_app

import sarl
from sarl.retrieval.http import RemoteIndex
from sarl.serve.index import create_index_app


def test_remote_passage_keeps_its_section_anchor(tmp_path):
    (page := tmp_path / "saw.html").write_text('<h2 id="warranty">Warranty</h2><p>Two years.</p>')
    index = sarl.build_index(page, tmp_path / "index", encoder="", base_url="https://example.com/")
    with serve_app(create_index_app(index)) as server:
        [passage] = RemoteIndex(server.url, timeout=10).search("warranty")
    assert passage.link == "https://example.com/saw.html#warranty"
