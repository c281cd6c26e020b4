"""LlamaIndex's default pipeline: its sentence splitter, vector store and retriever.

Its default reader passes HTML through with the tags, so it is given each page's main text instead.
"""

from pathlib import Path

import lxml.html
from llama_index.core import Document, StorageContext, VectorStoreIndex, load_index_from_storage
from llama_index.embeddings.huggingface import HuggingFaceEmbedding

from sarl.data.converters.html_cleanup import extract_main_content
from sarl.data.types import Passage
from sarl.utils.atomic_io import create_directory_atomically


def read_page(path: Path) -> Document:
    root = lxml.html.parse(path, lxml.html.HTMLParser(encoding="utf-8")).getroot()
    text = extract_main_content(root).text_content()
    return Document(text=text, metadata={"file_path": path.as_posix()})


class LlamaIndexRetriever:
    def __init__(self, manual: Path, encoder: str, storage_directory: Path) -> None:
        """Load the index in `storage_directory`, after building it if there is none."""
        prefixes = {"query_instruction": "query: ", "text_instruction": "passage: "}
        options = {"model_kwargs": {"dtype": "float32"}} | (prefixes if "e5-" in encoder else {})
        model = HuggingFaceEmbedding(encoder, **options)
        if not storage_directory.exists():
            documents = [read_page(page) for page in sorted(manual.rglob("*.html"))]
            index = VectorStoreIndex.from_documents(
                documents, embed_model=model, show_progress=True
            )
            with create_directory_atomically(storage_directory) as staging:
                index.storage_context.persist(staging)
        storage = StorageContext.from_defaults(persist_dir=str(storage_directory))
        self._index = load_index_from_storage(storage, embed_model=model)

    def search(self, query: str, top_k: int) -> list[Passage]:
        hits = self._index.as_retriever(similarity_top_k=top_k).retrieve(query)
        return [
            Passage(hit.node_id, "", hit.get_content(), hit.metadata["file_path"]) for hit in hits
        ]
