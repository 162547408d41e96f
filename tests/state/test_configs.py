"""OmegaConf and pydantic keep their rules through a restore, and their secrets out of the checkpoint."""

import dataclasses

import pydantic
import pytest
from omegaconf import OmegaConf, errors

import cloudckpt
from tests.state.records import Phase
from tests.state.support import restore, save


def stored(uri):
    return b"".join(path.read_bytes() for path in uri.rglob("*") if path.is_file())


def test_an_interpolation_is_stored_as_it_is_written(uri, monkeypatch):
    def make(n):
        return OmegaConf.create({"n": n, "job": {"token": "${oc.env:TEST_TOKEN}", "n": "${..n}", "own": n}})

    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    save(uri, {"job": make(1).job})
    assert b"hunter2" not in stored(uri)
    live = make(2)
    restore(uri, {"job": live.job})
    assert dict(live.job) == {"token": "hunter2", "n": 2, "own": 1}


def locked(**items):
    config = OmegaConf.create({"inner": items})
    OmegaConf.set_struct(config, True)
    OmegaConf.set_readonly(config, True)
    return config


@pytest.mark.parametrize("is_live", [True, False])
def test_a_locked_config_is_restored_and_stays_locked(uri, is_live):
    save(uri, {"x": locked(lr=1, added=[2])})
    live = locked(lr=0, setting=3)
    config = restore(uri, {"x": live if is_live else None})["x"]
    assert (config is live) == is_live
    assert config.inner == {"lr": 1, "added": [2]} | ({"setting": 3} if is_live else {})
    with pytest.raises(errors.ReadonlyConfigError):
        config.inner.lr = 5
    assert OmegaConf.is_struct(config.inner)


def test_a_structured_config_keeps_its_schema(uri):
    @dataclasses.dataclass
    class Stage:
        steps: int = 0

    @dataclasses.dataclass
    class Schema:
        phase: Phase = Phase.WARMUP
        stage: Stage | None = None
        stages: list[Stage] = dataclasses.field(default_factory=list)

    saved = Schema(Phase.DECAY, Stage(1), [Stage(2)])
    save(uri, {"x": OmegaConf.structured(saved), "misfit": OmegaConf.create({"steps": "many"})})
    live = {"x": OmegaConf.structured(Schema), "misfit": OmegaConf.structured(Stage)}
    with pytest.raises(cloudckpt.MismatchError, match=r"(?s)nothing was changed.*state\['misfit'\].*many"):
        restore(uri, live)
    assert OmegaConf.to_object(restore(uri, live, only="x")["x"]) == saved


class Access(pydantic.BaseModel):
    retries: int
    token: pydantic.SecretStr
    key: pydantic.SecretBytes
    database: pydantic.PostgresDsn
    proxy: pydantic.HttpUrl


def access(retries, secret):
    urls = {
        "database": f"postgresql://me:{secret}@db.invalid/x",
        "proxy": f"http://me:{secret}@proxy.invalid",
    }
    return Access(retries=retries, token=secret, key=secret.encode(), **urls)


def test_a_secret_is_not_stored_and_the_live_one_stays(uri):
    save(uri, {"x": access(3, "hunter2")})
    assert b"hunter2" not in stored(uri)
    assert cloudckpt.load(uri)["x"] == dict.fromkeys(Access.model_fields) | {"retries": 3}
    assert restore(uri, {"x": access(0, "rotated")})["x"] == access(3, "rotated")
    with pytest.raises(cloudckpt.MismatchError, match=r"\['token'\] is a SecretStr .* before restoring"):
        restore(uri, {"x": None})


def test_a_loop_neither_stores_nor_logs_a_secret(uri, monkeypatch, caplog):
    for steps, secret in enumerate(["hunter2", "hunter3"], 1):
        monkeypatch.setenv("TEST_TOKEN", secret)
        state = {"access": access(steps, secret), "config": OmegaConf.create({"key": "${oc.env:TEST_TOKEN}"})}
        with cloudckpt.Checkpointer(uri, every=1) as ckpt:
            assert list(ckpt.loop(state, steps=steps)) == [steps - 1]
    assert b"hunter" not in stored(uri) and "hunter" not in caplog.text


def test_a_restore_resolves_no_interpolation(uri, monkeypatch):
    resolved = []
    monkeypatch.setattr(OmegaConf, "_get_resolver", lambda name: resolved.append(name))
    saved = {key: OmegaConf.create({"a": f"${{{key}:1}}", "state_dict": "${named:1}"}) for key in "xy"}
    save(uri, saved)
    live = restore(uri, dict.fromkeys(saved, OmegaConf.create({"a": 1})))
    assert [OmegaConf.to_container(live[key])["a"] for key in "xy"] == ["${x:1}", "${y:1}"]
    assert not resolved
