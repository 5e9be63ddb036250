// desk.mts
import { agent, currentRunId, label, score, tool } from "backtrail";

const getOrder = tool(async ({ id }: { id: string }) => ({ id, cents: 1250 }), { name: "get_order" });
const refund = tool(async ({ cents }: { cents: number }) => console.log("refunding", cents), { name: "refund", effect: true });

export const desk = agent(
  async ({ thread, order }: { thread: string; order: string }) => {
    label({ plan: "gold" });
    const { cents } = await getOrder({ id: order });
    await refund({ cents });
    score(currentRunId(), "refunded", true);
    return `Refunded ${cents} cents.`;
  },
  { name: "desk", session: ({ thread }) => thread },
);
