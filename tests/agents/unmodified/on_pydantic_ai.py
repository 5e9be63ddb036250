import asyncio

from pydantic_ai import Agent
from weather import Forecast, forecast


async def main():
    async with Agent("openai-chat:gpt-4o", tools=[forecast]).run_stream("Weather?") as result:
        answer = "".join([text async for text in result.stream_text(delta=True)])
    returned = [
        part.content for message in result.all_messages() for part in message.parts if part.part_kind == "tool-return"
    ]
    assert [type(value) for value in returned] == [Forecast] * 3
    print("ANSWER", answer)


asyncio.run(main())
