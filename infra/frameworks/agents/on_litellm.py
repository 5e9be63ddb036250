# /// script
# dependencies = ["litellm==1.114.2"]
# ///
import json

import litellm
from library import QUESTION, find_book, lend

functions = {"find_book": find_book, "lend": lend}
tools = [{"type": "function", "function": {"name": name, "description": f.__doc__}} for name, f in functions.items()]
messages = [{"role": "user", "content": QUESTION}]
while (reply := litellm.completion("openai/gpt-4o", messages, tools=tools).choices[0].message).tool_calls:
    messages.append(reply)
    for call in reply.tool_calls:
        result = functions[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(reply.content)
