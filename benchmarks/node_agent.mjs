// The service that benchmarks/sidecar.py measures: node --expose-gc node_agent.mjs cpu|memory URL CONVERSATIONS.json

import { agent, flush, tool } from "backtrail";
import fs from "node:fs";
import OpenAI from "openai";

const [measure, url, file] = process.argv.slice(2);
const conversations = JSON.parse(fs.readFileSync(file, "utf8"));
const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "for-the-mock" });
const contentOf = tool((index, position) => conversations[index][position].content, { name: "content_of" });
let modelCalls = 0;

async function converse(index, turns) {
  const messages = conversations[index].slice(0, turns);
  for (const [position, message] of [...messages.entries()].slice(1)) {
    if (message.role === "assistant") {
      await client.chat.completions.create({ model: "gpt-4o", messages: messages.slice(0, position), user: `${index}` });
      modelCalls++;
    } else contentOf(index, position);
  }
}

const run = agent(converse);

async function cpu() {
  for (const index of conversations.keys()) if (index < 30) await run(index); // until the compiler has settled
  await flush(60_000);
  const before = process.cpuUsage();
  modelCalls = 0;
  for (const index of conversations.keys()) await run(index);
  const isWhole = await flush(60_000);
  const { user, system } = process.cpuUsage(before);
  return { isWhole, usEachCall: (user + system) / modelCalls };
}

async function memory() {
  const megabytes = [];
  let isWhole = true;
  for (let runs = 1; runs <= 20_000; runs++) {
    await run(runs % conversations.length, 3);
    if (runs % 5000) continue;
    isWhole &&= await flush(60_000);
    globalThis.gc();
    const { heapUsed, external } = process.memoryUsage();
    megabytes.push((heapUsed + external) / 2 ** 20);
  }
  return { isWhole, megabytes };
}

console.log(JSON.stringify(await { cpu, memory }[measure]()));
