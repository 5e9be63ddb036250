"""An agent on the OpenAI SDK, for a cohort to replay. Running it records every conversation."""

import openai

import backtrail
from benchmarks.workload import content_of, conversations, converse

client, look_up = openai.OpenAI(api_key="none"), backtrail.tool(content_of)


@backtrail.agent
def support(index: int) -> None:
    converse(index, lambda request: client.chat.completions.create(**request).model_dump(), look_up)


if __name__ == "__main__":
    for number in range(len(conversations())):
        support(number)
