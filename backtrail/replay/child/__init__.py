"""The sandboxed process in which the agent's code runs again."""
