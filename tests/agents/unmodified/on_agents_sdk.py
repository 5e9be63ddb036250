import asyncio

from agents import Agent, Runner, function_tool, set_default_openai_api
from weather import forecast

set_default_openai_api("chat_completions")


async def main():
    result = Runner.run_streamed(Agent(name="forecaster", model="gpt-4o", tools=[function_tool(forecast)]), "Weather?")
    async for _ in result.stream_events():
        pass
    print("ANSWER", result.final_output)


asyncio.run(main())
