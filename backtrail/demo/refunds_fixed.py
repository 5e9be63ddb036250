"""The refund agent's next release: its retriever takes the newest policy."""

from backtrail import agent, tool
from backtrail.demo.refunds import converse
from backtrail.demo.shop import POLICIES


@tool
def find_policy(topic: str) -> str:
    return str(max(POLICIES, key=lambda policy: policy["year"])["text"])


@agent(name="refunds", release="shop-2")
def support(email: str, text: str) -> str:
    return converse(text, find_policy)
