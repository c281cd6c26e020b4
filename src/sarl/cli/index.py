"""`sarl index`."""

from typing import Annotated

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_line
from sarl.cli.parameters import Columns, OutputDirectory, parse_columns
from sarl.data.documents import CHUNK_BYTES

USAGE = "CORPUS... --out DIR"


def run_command(
    corpus: Annotated[
        list[str],
        Parameter(
            name="CORPUS...",
            help="documents, directories of them, tables of passages, or hf:OWNER/NAME:SPLIT",
        ),
    ],
    /,
    *,
    out: OutputDirectory,
    replace: Annotated[
        bool, Parameter(help="replace the index in --out, which stays usable during the build")
    ] = False,
    update: Annotated[
        bool, Parameter(help="like --replace, but convert and encode only the changed files")
    ] = False,
    base_url: Annotated[
        str | None,
        Parameter(metavar="URL", help="where the documents are published, for links in citations"),
    ] = None,
    columns: Columns = None,
    chunk_bytes: Annotated[
        int | None,
        Parameter(help=f"the maximum UTF-8 bytes of a passage from a document: {CHUNK_BYTES}"),
    ] = None,
    encoder: Annotated[
        str | None,
        Parameter(
            metavar="MODEL",
            help='add vectors by this model; English documents get one, and "" means BM25 only',
        ),
    ] = None,
    reranker: Annotated[
        str | None,
        Parameter(metavar="MODEL", help='rerank with this cross-encoder, or "" with none'),
    ] = None,
    vectors: Annotated[
        str | None, Parameter(metavar="FILE", help="a FAISS file precomputed with --encoder")
    ] = None,
) -> None:
    index = sarl.build_index(
        corpus,
        out,
        columns=parse_columns(columns),
        chunk_bytes=chunk_bytes,
        encoder=encoder,
        vectors=vectors,
        reranker=reranker,
        base_url=base_url,
        replace=replace,
        update=update,
    )
    print_line(f"Indexed {len(index)} passages in {out}")
