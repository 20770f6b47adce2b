from collections import defaultdict

import pytest

from phasewise_operator.desired import desired_state, occupied
from phasewise_operator.diagnosis import pod_problem
from phasewise_operator.manifests.metadata import selector
from phasewise_operator.manifests.pods import Images
from phasewise_operator.revision import revision_id
from phasewise_operator.rollout import split
from phasewise_wire.roles import Role
from tests.support.resources import SIMULATED, service

IMAGES = Images("base", "cpu", "cuda")
COMMIT = "a" * 40


def counts(prefill, decode):
    return {Role.PREFILL: prefill, Role.DECODE: decode}


def desire(chat, pods=(), stored=None, current=None, images=IMAGES):
    return desired_state(chat, defaultdict(list, Pod=list(pods)), stored or {}, current, counts(2, 3), images)


def of_kind(desired, kind):
    return {each["metadata"]["name"]: each for each in desired.objects if each["kind"] == kind}


def fetched(chat, message=COMMIT):
    ended = {"name": "main", "state": {"terminated": {"exitCode": 0, "message": message}}}
    labels = selector(chat, "fetch", revision_id(chat.spec))
    return {"metadata": {"labels": labels}, "status": {"containerStatuses": [ended]}}


def test_a_service_owns_two_pools_its_routers_and_their_services():
    chat = service(engine=SIMULATED)
    desired, revision = desire(chat), revision_id(chat.spec)
    sizes = {name: each["spec"]["replicas"] for name, each in of_kind(desired, "Deployment").items()}
    assert sizes == {"chat-router": 2, f"chat-prefill-{revision}": 2, f"chat-decode-{revision}": 3}
    assert set(of_kind(desired, "Service")) == {"chat", "chat-prefill", "chat-decode"}
    assert {each["metadata"]["ownerReferences"][0]["uid"] for each in desired.objects} == {"uid-1"}
    assert desired.progress.url == "http://chat.team.svc/v1"


def test_workers_wait_for_the_commit_and_a_later_revision_keeps_it():
    chat = service()
    waiting = desire(chat, [fetched(chat, "--not-a-commit")])
    assert (len(of_kind(waiting, "Job")), set(of_kind(waiting, "Deployment"))) == (1, {"chat-router"})
    resolved = desire(chat, [fetched(chat)])
    assert (of_kind(resolved, "Job"), resolved.progress.model_commit) == ({}, COMMIT)
    assert desire(service(engine={"image": "new"}), stored=resolved.revisions).progress.model_commit == COMMIT
    assert desire(service(model={"revision": "v2"}), stored=resolved.revisions).progress.model_commit is None


def test_an_upgraded_operator_keeps_the_stored_worker_templates():
    chat = service(engine=SIMULATED)
    before = desire(chat)
    after = desire(chat, stored=before.revisions, images=Images("base2", "cpu2", "cuda2"))
    assert [each["metadata"]["name"] for each in after.objects if each not in before.objects] == [
        "chat-router"
    ]


def test_an_evicted_pod_is_a_problem_only_until_it_is_replaced():
    chat = service(engine=SIMULATED)
    metadata = {"labels": selector(chat, "decode", revision_id(chat.spec))}
    evicted = {"metadata": metadata, "status": {"phase": "Failed", "message": "The node was low on memory."}}
    ready = {"metadata": metadata, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    assert "low on memory" in desire(chat, [evicted]).progress.problems["decode"].message
    assert desire(chat, [evicted, ready]).progress.problems == {}


def test_the_longest_name_fits_every_object():
    chat = service("a" * 55)
    names = [*of_kind(desire(chat), "Service"), *of_kind(desire(chat), "Job")]
    assert max(map(len, names)) == 63


@pytest.mark.parametrize(
    ("current", "old", "new", "expected_current", "expected"),
    [
        (None, (0, 0), (1, 0), None, {"new": (3, 4)}),
        (None, (0, 0), (1, 1), "new", {"new": (3, 4)}),
        ("old", (3, 4), (3, 0), "old", {"new": (3, 4), "old": (3, 4)}),
        ("old", (3, 4), (3, 1), "old", {"new": (3, 4), "old": (1, 3)}),
        ("old", (1, 1), (3, 4), "new", {"new": (3, 4)}),
        ("old", (0, 4), (1, 1), "new", {"new": (3, 4)}),
    ],
)
def test_the_old_revision_gives_way_only_to_ready_workers(current, old, new, expected_current, expected):
    result = split(counts(3, 4), current, "new", {"old": counts(*old), "new": counts(*new)})
    assert result.current == expected_current
    assert result.replicas == {name: counts(*sizes) for name, sizes in expected.items()}


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        ({"state": {"waiting": {"reason": "ErrImagePull"}}}, "A decode pod cannot pull the image mine."),
        (
            {"state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}},
            "A decode pod was killed for using more memory than it may.",
        ),
        (
            {
                "state": {"running": {}},
                "lastState": {"terminated": {"exitCode": 1, "message": "Trace\nOops\n"}},
            },
            "A decode pod is starting again, after it failed: Oops.",
        ),
        ({"state": {"terminated": {"exitCode": 139}}}, "A decode pod failed: it exited with status 139."),
    ],
)
def test_a_failing_container_is_put_in_plain_words(container, message):
    problem = pod_problem(
        {"metadata": {}, "status": {"containerStatuses": [{"image": "mine", **container}]}}, "decode"
    )
    assert (problem and problem.message) == message


def test_pools_at_zero_try_a_revision_and_departing_pods_still_occupy_their_gpus():
    untried = split(counts(0, 0), "old", "new", {}, counts(1, 1))
    assert (untried.current, untried.replicas) == ("old", {"new": counts(1, 1), "old": counts(0, 0)})
    asleep = split(counts(0, 0), "old", "new", {"new": counts(1, 1)}, counts(1, 1))
    assert (asleep.current, asleep.replicas) == ("new", {"new": counts(0, 0)})
    ready = {"old": counts(0, 3), "new": counts(0, 1)}
    assert split(counts(0, 3), "old", "new", ready).replicas["old"] == counts(0, 2)

    labels = selector(service(), "decode")
    pod, deployment = (
        {"metadata": {"labels": labels}},
        {"metadata": {"labels": labels}, "spec": {"replicas": 2}},
    )
    leaving = {"metadata": {"labels": labels, "deletionTimestamp": "now"}}
    evicted = pod | {"status": {"phase": "Failed"}}
    for pods, taken in (([], 2), ([pod] * 3, 3), ([pod, leaving], 3), ([pod, pod, evicted], 2)):
        assert occupied({"Pod": pods, "Deployment": [deployment]}, Role.DECODE) == taken
