import asyncio
import json
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.sse import sse_client
from openai import AsyncOpenAI


async def ask(messages, tools):
    async with AsyncOpenAI().chat.completions.stream(model="gpt-4o", messages=messages, tools=tools) as stream:
        return (await stream.get_final_completion()).choices[0].message


async def main():
    program = StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])
    url = "".join(sys.argv[1:])
    async with Client(sse_client(url) if url.endswith("/sse") else url or stdio_client(program)) as client:
        listed = (await client.list_tools()).tools
        tools = [{"type": "function", "function": {"name": t.name, "parameters": t.input_schema}} for t in listed]
        messages = [{"role": "user", "content": "Weather?"}]
        calls = (await ask(messages, tools)).tool_calls
        results = await asyncio.gather(
            *(client.call_tool(c.function.name, json.loads(c.function.arguments)) for c in calls)
        )
        messages += [
            {"role": "tool", "tool_call_id": c.id, "content": r.content[0].text}
            for c, r in zip(calls, results, strict=True)
        ]
        print("ANSWER", (await ask(messages, tools)).content)


asyncio.run(main())
