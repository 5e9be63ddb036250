# /// script
# dependencies = ["celery==5.7.0", "openai"]
# [tool.trial]
# needs = "a forked worker, and a queue of files"
# command = "celery --app on_celery worker --concurrency 2 --without-gossip --without-mingle --without-heartbeat"
# setup = "mkdir data; python on_celery.py"
# script = [{ text = "{answer}" }]
# ///
from celery import Celery
from celery.signals import task_success
from openai import OpenAI

folders = dict.fromkeys(("data_folder_in", "data_folder_out"), "data") | {"control_folder": "exchanges"}
app = Celery(broker="filesystem://", broker_transport_options=folders, worker_redirect_stdouts=False)


@app.task(name="lend")
def lend(reader: str) -> str | None:
    asked = [{"role": "user", "content": f"Please lend {reader} the blue atlas."}]
    return OpenAI().chat.completions.create(model="gpt-4o", messages=asked).choices[0].message.content


@task_success.connect
def close_the_desk(result: str, **_: object) -> None:
    print(result, flush=True)
    app.control.shutdown()


if __name__ == "__main__":
    lend.delay("card 17")
