import hashlib
import io
import json
import pickle
import stat
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grokstream import Message, SessionError, Snapshot
from tests.sessions.support import V1_PATH

V1 = V1_PATH.read_bytes()
ID = Snapshot.from_bytes(V1).session_id
HISTORY = f"{ID}/chat_history.jsonl"


def repack_archive(change, update_manifest=False):
    """Return the archive after `change(members)`, with a valid checksum in its comment."""
    with zipfile.ZipFile(io.BytesIO(V1)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(members)
    if update_manifest:
        manifest["files"] = {
            name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            for name, data in members.items()
            if name != "manifest.json"
        }
        members["manifest.json"] = json.dumps(manifest)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
        archive.comment = bytes(64)
    body = buffer.getvalue()[:-64]
    return body + hashlib.sha256(body).hexdigest().encode()


def create_link_member():
    info = zipfile.ZipInfo(f"{ID}/link")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return info


def test_version_1_opens():
    user, call, result, answer = Snapshot.from_bytes(V1).messages
    assert user == Message("user", "Remember the word heron")
    assert call.tool_calls[0].name == "spawn_subagent"
    assert result.tool_call_id == "call-1"
    assert answer == Message("assistant", "I will remember heron")


async def test_version_1_resumes(kit):
    kit.add("Heron")
    await kit.grok().run("Which word?", resume=Snapshot.from_bytes(V1))
    assert "Remember the word heron" in kit.requests[0].texts("user")


def test_the_documented_format_is_enough_to_write_one():
    assert (
        Snapshot.from_bytes(repack_archive(lambda _: None, update_manifest=True)).session_id == ID
    )


async def test_a_snapshot_is_a_value_and_needs_no_file(tmp_path):
    snapshot, path = Snapshot.from_bytes(bytearray(V1)), tmp_path / "work.groksession"
    path.write_text("older")
    await snapshot.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]
    loaded = await Snapshot.load(path)
    path.unlink()
    assert {loaded} == {snapshot, pickle.loads(pickle.dumps(snapshot))}
    assert loaded.to_bytes() == V1
    assert repr(loaded) == f"Snapshot(session_id={ID!r})"
    with pytest.raises(AttributeError):
        loaded.session_id = "other"
    with pytest.raises(SessionError, match="No such file"):
        await Snapshot.load(path)


NEWER_MANIFEST = json.dumps({"format": "grokstream-snapshot", "version": 2})


@pytest.mark.parametrize(
    ("change", "update_manifest", "pattern"),
    [
        (lambda m: m.update({HISTORY: m[HISTORY].replace(b"heron", b"egret")}), False, "checksum"),
        (lambda m: m.pop(f"{ID}/updates.jsonl"), False, "missing its member .*updates"),
        (lambda m: m.pop(f"{ID}/summary.json"), True, "missing its member .*summary"),
        (lambda m: m.pop("manifest.json"), False, "manifest.json is missing"),
        (lambda m: m.update({f"{ID}/more": b""}), False, "extra member"),
        (lambda m: m.update({create_link_member(): b"/etc"}), False, "is a link"),
        (lambda m: m.update({f"{ID}/../../x": b""}), True, "leaves its directory"),
        (lambda m: m.update({"/x": b""}), True, "leaves its directory"),
        (lambda m: m.update({"auth.json": b""}), True, "outside the directories"),
        (lambda m: m.update({"manifest.json": NEWER_MANIFEST}), False, "version 2, which is newer"),
        (lambda m: m.update({HISTORY: m[HISTORY].partition(b"\n")[0]}), True, "corrupt"),
    ],
    ids=range(11),
)
def test_each_fault_is_named(change, update_manifest, pattern):
    with pytest.raises(SessionError, match=pattern):
        Snapshot.from_bytes(repack_archive(change, update_manifest))


def test_a_size_past_the_limit_is_refused_unread():
    # The offset of the uncompressed size in the central directory.
    offset = V1.rindex(HISTORY.encode(), 0, V1.rindex(b"PK\x05\x06")) - 46 + 24
    with pytest.raises(SessionError, match="over the limit of 1 GiB"):
        Snapshot.from_bytes(V1[:offset] + (2**31).to_bytes(4, "little") + V1[offset + 4 :])


@given(st.integers(1, len(V1)) | st.integers(1, 4000), st.integers(1, 255))
def test_any_truncation_and_any_changed_byte_is_refused(distance_from_end, mask):
    index = len(V1) - distance_from_end
    for data in (V1[:index], V1[:index] + bytes([V1[index] ^ mask]) + V1[index + 1 :]):
        with pytest.raises(SessionError):
            Snapshot.from_bytes(data)
