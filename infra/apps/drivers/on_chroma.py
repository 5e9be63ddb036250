# /// script
# dependencies = ["chromadb==1.5.9", "openai"]
# [tool.trial]
# needs = "a store in native code, filled earlier and searched outside a tool"
# setup = "python on_chroma.py fill"
# script = [{ text = "It is not in the catalogue." }, { after = "G-12", text = "{answer}" }]
# ///
import sys
from pathlib import Path

import chromadb
from openai import OpenAI

books = chromadb.PersistentClient("data").get_or_create_collection("books", embedding_function=None)
if sys.argv[1:]:
    books.add(ids="atlas", documents=Path("catalogue.txt").read_text(), embeddings=[0.1, 0.2, 0.3, 0.4])
else:
    client, question = OpenAI(), "Please lend me the blue atlas."
    vector = client.embeddings.create(model="text-embedding-3-small", input=question, encoding_format="float")
    found = books.query(vector.data[0].embedding, n_results=1)["documents"]
    print(client.responses.create(model="gpt-4o", input=f"{question} {found}").output_text)
