"""A fleet like a managed one: TLS everywhere, SASL and OAuth, and a broker with a topic policy."""

import base64
import json
import subprocess
import sys
import time

import pytest

from backtrail.common.kafka import client_config
from backtrail.settings import Settings
from infra import tools
from infra.fleet import TestFleet
from infra.native import SERVICES, NativeStack, free_port
from tests.support import eventually, http_server, program, python, shell

pytestmark = [pytest.mark.fleet, pytest.mark.xdist_group("secured")]
BROKER = """
ssl.keystore.type=PEM
ssl.keystore.location={folder}/both.pem
sasl.enabled.mechanisms=PLAIN,OAUTHBEARER
create.topic.policy.class.name=Policy
listener.name.sasl_ssl.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_agent="for-this-test";
"""
POLICY = """
public class Policy implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        if (request.configs().containsKey("segment.ms") || request.configs().containsKey("min.insync.replicas"))
            throw new org.apache.kafka.common.errors.PolicyViolationException("that setting is ours");
    }
    public void configure(java.util.Map<String, ?> settings) {}
    public void close() {}
}
"""
TOKENS = """
    import base64, json, time
    def token():
        parts = ({"alg": "none"}, {"sub": "agent", "exp": time.time() + 600})
        return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts), time.time() + 600
"""


def test_every_client_works_with_services_that_are_secured_and_managed(tmp_path, module):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split()], check=True, capture_output=True)
    (tmp_path / "both.pem").write_text((tmp_path / "key.pem").read_text() + (tmp_path / "ca.pem").read_text())
    address = f"127.0.0.1:{free_port()}"
    secured = NativeStack(
        tmp_path / "services", listener=f",SASL_SSL://{address}", broker_settings=BROKER.format(folder=tmp_path)
    )
    secured.certificate = (tmp_path / "ca.pem", tmp_path / "key.pem")
    (tmp_path / "Policy.java").write_text(POLICY)
    subprocess.run(
        [program("javac"), "-cp", tools.kafka_classpath(), "-d", secured.folder / "plugins", "Policy.java"], check=True
    )
    plain = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "agent",
        "sasl.password": "for-this-test",
    }
    shared = {"KAFKA": address, "CA_FILE": str(tmp_path / "ca.pem")}
    by_password, by_token = {"KAFKA_OPTIONS": json.dumps(plain)}, {"KAFKA_OAUTH": module(TOKENS, "tokens") + ":token"}
    source = module(
        "with backtrail.run():\n    backtrail.conclude('untested', passed=True)\nassert backtrail.flush(30)"
    )
    try:
        secured.start(*SERVICES)
        with http_server(lambda handler, _: handler.reply(b"")) as (url, seen):
            routes = json.dumps([{"kind": "slack", "url": url}])
            for count, (engine, login) in enumerate(
                (("faust", by_token), ("confluent", by_token), ("faust", by_password)), 1
            ):
                with TestFleet(secured, tmp_path / str(count), ALERTS=routes, **shared, **login) as fleet:
                    fleet.worker(engine)
                    fleet.spawn([sys.executable, "-m", "backtrail", "alerts"])
                    python(source, env=fleet.environment)
                    eventually(lambda count=count: len(seen) == count)
                    assert shell("replay", "latest", "--json", env=fleet.environment).json["status"] == "FULL_REPLAY"
        assert shell("erase", "latest", env=fleet.environment).status == 0
        wrong = {"BACKTRAIL_KAFKA_OPTIONS": json.dumps(plain | {"sasl.password": "wrong"})}
        refused = shell("doctor", env=fleet.environment | wrong)
        assert (refused.status, "Authentication failed" in refused.out) == (4, True)
        assert (
            "certificate is not trusted" in shell("show", "abc", env=fleet.environment | {"BACKTRAIL_CA_FILE": ""}).err
        )
    finally:
        secured.stop()


def test_an_msk_token_is_signed_for_the_brokers_region(monkeypatch):
    for name, value in (("ACCESS_KEY_ID", "test"), ("SECRET_ACCESS_KEY", "test"), ("EC2_METADATA_DISABLED", "true")):
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = Settings(kafka="b-1.demo.abc.c2.kafka.eu-west-1.amazonaws.com:9098", kafka_oauth="aws-msk-iam")
    token, expiry_s = client_config(settings)["oauth_cb"]("")
    assert b"kafka.eu-west-1.amazonaws.com" in base64.urlsafe_b64decode(token + "==")
    assert 0 < expiry_s - time.time() <= 900
