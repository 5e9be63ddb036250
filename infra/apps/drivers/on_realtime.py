# /// script
# dependencies = ["openai[realtime]==3.76.1"]
# [tool.trial]
# needs = "the Realtime API's WebSocket"
# script = [{ text = "Which card is yours?" }, { after = "Card 17", text = "{answer}" }]
# ///
import os

from openai import OpenAI

with OpenAI(websocket_base_url=os.environ["REALTIME_URL"]).realtime.connect(model="gpt-realtime") as call:
    for words in ("Please lend me the blue atlas.", "Card 17."):
        said = [{"type": "input_text", "text": words}]
        call.conversation.item.create(item={"type": "message", "role": "user", "content": said})
        call.response.create()
        print(call.recv().response.output[0].content[0].text)
