# /// script
# dependencies = ["aider-chat==0.86.2"]
# [tool.trial]
# python = "3.12"
# needs = "an installed command that edits a tracked file, and talks to git"
# command = """aider --model gpt-4o --yes-always --no-pretty --no-fancy-input --no-show-release-notes
#     --no-show-model-warnings --read catalogue.txt --message 'Lend the blue atlas for longer.' rules.py"""
# setup = """
# git init -q; git config user.name Library; git config user.email desk@library.example
# echo "LOAN_WEEKS = 2" > rules.py; git add rules.py; git commit -qm "Open the desk"
# mkdir -p ~/.aider/caches  # with prices there, it fetches none
# echo '{"gpt-4o": {"litellm_provider": "openai"}, "gpt-4o-mini": {"litellm_provider": "openai"}}' \
#     > ~/.aider/caches/model_prices_and_context_window.json
# """
# script = [
#     { text = "{answer}\n\nrules.py\n```\n<<<<<<< SEARCH\nLOAN_WEEKS = 2\n=======\nLOAN_WEEKS = 3\n>>>>>>> REPLACE\n```" },
#     { after = "one-line", text = "Lend for three weeks" },
# ]
# ///
"""The command is all that drives it."""
