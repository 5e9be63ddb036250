"""TLS and SASL settings reach every Kafka client."""

import json
import subprocess
import sys

import pytest

from infra.fleet import TestFleet
from infra.native import NativeStack, free_port
from tests.support import eventually, http_server, program, python, shell

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("fleet")]
BROKER = """
ssl.keystore.type=PEM
ssl.keystore.location={folder}/both.pem
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_agent="for-this-test";
"""


def test_every_client_works_through_sasl_over_tls(stack, tmp_path, module):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split()], check=True, capture_output=True)
    (tmp_path / "both.pem").write_text((tmp_path / "key.pem").read_text() + (tmp_path / "ca.pem").read_text())
    address = f"127.0.0.1:{free_port()}"
    secured = NativeStack(
        tmp_path / "broker", listener=f",SASL_SSL://{address}", broker_settings=BROKER.format(folder=tmp_path)
    )
    options = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "agent",
        "sasl.password": "for-this-test",
    }
    settings = {"KAFKA": address, "KAFKA_OPTIONS": json.dumps(options), "CA_FILE": str(tmp_path / "ca.pem")}
    program_file = module(
        "with backtrail.run():\n    backtrail.conclude('untested', passed=True)\nassert backtrail.flush(30)"
    )
    try:
        secured.start("kafka")
        with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
            for count, engine in enumerate(("faust", "confluent"), 1):
                with TestFleet(
                    stack, tmp_path / engine, ALERTS=json.dumps([{"kind": "slack", "url": url}]), **settings
                ) as fleet:
                    fleet.worker(engine)
                    fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
                    python(program_file, env=fleet.environment)
                    eventually(lambda count=count: len(seen) == count)
                    assert shell("replay", "latest", "--json", env=fleet.environment).json["status"] == "FULL_REPLAY"
        wrong = {"BACKTRAIL_KAFKA_OPTIONS": json.dumps(options | {"sasl.password": "wrong"})}
        refused = shell("doctor", env=fleet.environment | wrong)
        assert refused.status == 4
        assert "Authentication failed" in refused.out
    finally:
        secured.stop()
