# Copy to .github/workflows/. It runs each pull request's agent on last week's traffic, and fails if a side effect changes.
# The runner must reach the fleet. It reads payloads, so do not run it for pull requests from forks.
name: gate
on: pull_request
permissions:
  contents: read
jobs:
  gate:
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    env:
      BACKTRAIL_KAFKA: ${{ vars.BACKTRAIL_KAFKA }}
      BACKTRAIL_S3_URL: ${{ vars.BACKTRAIL_S3_URL }}
      BACKTRAIL_S3_ACCESS_KEY: ${{ secrets.BACKTRAIL_S3_ACCESS_KEY }}
      BACKTRAIL_S3_SECRET_KEY: ${{ secrets.BACKTRAIL_S3_SECRET_KEY }}
      BACKTRAIL_CLICKHOUSE_URL: ${{ secrets.BACKTRAIL_CLICKHOUSE_URL }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -r requirements.txt  # which lists Backtrail, with its `pipeline` extra
      - run: >
          backtrail gate --agent support:support
          --where "agent = 'support' AND state = 'sealed' AND started > now() - INTERVAL 7 DAY"
          --markdown gate.md --junit gate.xml --purpose "pull request gate"
      - if: always() && hashFiles('gate.md') != ''
        run: cat gate.md >> "$GITHUB_STEP_SUMMARY"
