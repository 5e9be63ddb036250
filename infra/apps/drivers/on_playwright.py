# /// script
# dependencies = ["playwright==1.66.1", "openai"]
# [tool.trial]
# needs = "a driver on pipes, which a tool shares with the rest of the program"
# script = [{ tool = "press", arguments = { label = "Look it up" } }, { after = "G-12", text = "{answer}" }]
# ///
import asyncio
import json
import os
import shutil
from typing import Any

from openai import AsyncOpenAI
from playwright.async_api import async_playwright


async def browse() -> None:
    async with async_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = await (await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)).new_page()
        await page.goto(os.environ["OPENAI_BASE_URL"])

        async def press(label: str) -> str:
            await page.get_by_role("button", name=label).click()
            return await page.locator("body").aria_snapshot()

        client, tools = AsyncOpenAI(), [{"type": "function", "name": "press"}]
        items: list[Any] = [{"role": "user", "content": "Please lend me the blue atlas."}]
        while not (reply := await client.responses.create(model="gpt-4o", input=items, tools=tools)).output_text:
            call = reply.output[0]
            seen = await press(**json.loads(call.arguments))
            items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": seen}]
        print(reply.output_text, await page.title())


asyncio.run(browse())
