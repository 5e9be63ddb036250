"""The airline workload under Backtrail: `python airline_agent.py SHARD SHARDS` records its share of the 200."""

import json
import sys
from pathlib import Path

import airline
import openai

import backtrail

listen = backtrail.tool(airline.listen)
look_up = backtrail.tool(airline.look_up)
change = backtrail.tool(effect=True)(airline.change)
client = openai.OpenAI()
run_ids = []


@backtrail.agent
def support(task):
    run_ids.append(backtrail.current_run_id())
    return airline.converse(task, client, listen, look_up, change)


if __name__ == "__main__":
    shard, shards = map(int, sys.argv[1:])
    outcomes = [support(airline.task(index)) for index in range(shard, 200, shards)]
    Path(f"outcomes-{shard}.json").write_text(json.dumps(dict(zip(run_ids, outcomes, strict=True))))
