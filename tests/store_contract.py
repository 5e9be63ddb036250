"""What every store promises. A subclass supplies the fixture `deployment`."""

from backtrail.producers.log.writer import Content
from backtrail.schemas.bodies import Observation, Task
from backtrail.schemas.keys import StreamKey, StreamKind
from backtrail.schemas.manifests import Marker, sign_marker
from backtrail.schemas.wire.bundle import Bundle
from backtrail.schemas.wire.codec import decode, keep_payloads
from backtrail.sinks.store.run_store import folder_of
from tests.support import KEY, Chain


def chain_of(key, *names):
    chain = Chain(key)
    chain.emit(Task("agent"))
    for name in names:
        chain.emit(Observation(name), [Content("result", name.encode() * 20, tier=3)])
    return chain


def marker(deployment, key, action, **more):
    deployment.keyring.create_signing_key()
    decree = Marker(action=action, time_us=1, actor="operator", purpose="", **more)
    return Bundle(key, markers=[sign_marker(key, "0" * 64, decree, deployment.keyring.signer)])


class StoreContract:
    def test_a_stream_is_the_union_of_what_was_appended_however_often(self, deployment):
        chain, store = chain_of(KEY, "a", "b"), deployment.store
        assert (store.holds(KEY), store.load(KEY).events) == (False, [])
        store.append([Bundle(KEY, chain.raw[:2]), Bundle(KEY, chain.raw[1:]), Bundle(KEY, chain.raw[:2])])
        assert store.holds(KEY)
        assert sorted(event.raw for event in store.load(KEY).events) == sorted(chain.raw)

    def test_streams_are_listed_by_tenant_kind_subject_and_start(self, deployment):
        run, longer, replay, other = keys = [
            StreamKey("acme", "abc"),
            StreamKey("acme", "abcd"),
            StreamKey.of("acme", StreamKind.REPLAY, "abc", "1"),
            StreamKey("acme2", "abc"),
        ]
        store = deployment.store
        store.append([Bundle(key, chain_of(key).raw) for key in keys])
        deployment.blobs.put("acme/notes/by/someone.txt", b"not ours")
        assert sorted(store.tenants()) == ["acme", "acme2"]
        assert sorted(store.keys("acme")) == [run, longer, replay]
        assert list(store.keys("acme2", StreamKind.RUN)) == [other]
        assert list(store.keys("acme", StreamKind.REPLAY, "abc")) == [replay]
        assert list(store.keys("acme", StreamKind.REPLAY, "ab")) == []
        assert sorted(store.keys_starting_with("acme", StreamKind.RUN, "ab")) == [run, longer]
        assert [event.key for event in store.load(run).events] == [run]

    def test_status_tells_absent_held_and_erased_apart(self, deployment):
        absent, held, erased = keys = [StreamKey("default", name) for name in ("absent", "held", "erased")]
        deployment.store.append([Bundle(key, chain_of(key).raw) for key in (held, erased)])
        deployment.store.append([marker(deployment, held, "hold"), marker(deployment, erased, "erase")])
        assert [(s.key, s.is_absent, s.held, s.erased) for s in deployment.store.status(keys)] == [
            (absent, True, False, False),
            (held, False, True, False),
            (erased, False, False, True),
        ]

    def test_an_erased_stream_keeps_its_marker_and_cannot_return(self, deployment):
        store, bundle = deployment.store, Bundle(KEY, chain_of(KEY, "a").raw)
        store.append([bundle, marker(deployment, KEY, "erase")])
        assert [store.erase(KEY), store.erase(KEY)] == [True, False]
        store.append([bundle])
        assert (store.load(KEY).erased, store.load(KEY).events) == (True, [])

    def test_a_rewrite_leaves_only_the_new_events(self, deployment):
        store, chain = deployment.store, chain_of(KEY, "a")
        store.append([Bundle(KEY, chain.raw)])

        def without_payloads(events):
            return [decode(keep_payloads(event, lambda _: False)) for event in events]

        assert [store.rewrite(KEY, without_payloads), store.rewrite(KEY, without_payloads)] == [True, False]
        assert [(e.hash, e.payloads) for e in store.load(KEY).events] == [(e.hash, {}) for e in chain.events]

    def test_a_stream_that_does_not_fit_is_counted_and_not_read(self, deployment):
        chain, asked = chain_of(KEY, "a", "b"), []
        deployment.store.append([Bundle(KEY, chain.raw)])
        (evidence,) = deployment.store.load_each([KEY], lambda *size: asked.append(size))
        assert (evidence.events, evidence.unread, asked) == ((), 3, [(3, sum(map(len, chain.raw)))])

    def test_damage_is_a_finding_and_the_rest_is_still_read(self, deployment):
        chain = chain_of(KEY, "a")
        deployment.store.append([Bundle(KEY, chain.raw[:1])])
        (name,) = deployment.blobs.objects(folder_of(KEY))
        deployment.blobs.put(name, b"scribble")
        deployment.store.append([Bundle(KEY, chain.raw[1:])])
        evidence = deployment.store.load(KEY)
        assert [finding.code for finding in evidence.damage] == ["HASH_MISMATCH"]
        assert [event.raw for event in evidence.events] == chain.raw[1:]
