# /// script
# dependencies = ["streamlit==1.69.0", "openai", "websockets"]
# [tool.trial]
# needs = "its own server, a visitor's WebSocket, and the signal that stops it"
# command = "streamlit run on_streamlit.py --server.headless true --server.address 127.0.0.1 --server.port {port}"
# visitor = "python on_streamlit.py {port}"
# script = [{ text = "{answer}" }]
# ///
import sys
from pathlib import Path

import streamlit
from openai import OpenAI
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

if streamlit.runtime.exists():
    question = f"Please lend me the blue atlas. {Path('catalogue.txt').read_text()}"
    streamlit.write(answer := OpenAI().responses.create(model="gpt-4o", input=question).output_text)
    print(answer, flush=True)
else:  # a reader opens the page, and waits until it is whole
    with connect(f"ws://127.0.0.1:{sys.argv[1]}/_stcore/stream", subprotocols=["streamlit"], proxy=None) as page:
        page.send(BackMsg(rerun_script={}).SerializeToString())
        while ForwardMsg.FromString(page.recv()).WhichOneof("type") != "script_finished":
            pass
