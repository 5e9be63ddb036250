FROM python:3.12-slim
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY backtrail backtrail
COPY node/package.json node/
COPY node/src node/src
RUN pip install --no-cache-dir --disable-pip-version-check -c constraints.txt ".[pipeline,console,registry,msk]" \
    && useradd --uid 10001 backtrail \
    && install -d -m 1777 /data /keys
USER backtrail
WORKDIR /data
ENV BACKTRAIL_HOME=/data/home BACKTRAIL_KEYS=/keys
ENTRYPOINT ["backtrail"]
