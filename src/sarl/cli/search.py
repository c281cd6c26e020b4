"""`sarl search`."""

from typing import Annotated

from cyclopts import Parameter

import sarl
from sarl.cli.output import print_json, print_passage
from sarl.cli.parameters import INDEX_HELP, Retriever

USAGE = "INDEX QUERY"


def run_command(
    index: Annotated[str, Parameter(help=INDEX_HELP)],
    query: Annotated[str, Parameter(help="plain text")],
    /,
    *,
    top_k: Annotated[int, Parameter(help="the number of passages")] = 3,
    retriever: Retriever = "auto",
    neighbors: Annotated[
        bool, Parameter(help="add the passages before and after each one in its section")
    ] = False,
    json: Annotated[bool, Parameter(help="print a JSON list of id, title, text and score")] = False,
) -> None:
    if neighbors:
        from sarl.retrieval.factory import open_index_directory

        local_index = open_index_directory(index, retriever)
        passages = local_index.add_neighbors(local_index.search(query, top_k))
    else:
        passages = sarl.open_index(index, retriever).search(query, top_k)
    if json:
        print_json(
            [
                {k: v for k, v in vars(passage).items() if v or k not in ("url", "anchor")}
                for passage in passages
            ]
        )
    elif not passages:
        print("No passage matches.")
    else:
        for passage in passages:
            print_passage(passage)
