import json
import os

import fsspec
import pytest
from botocore.auth import SigV4Auth
from prefect.blocks.system import Secret
from prefect_api import artifacts_of, search
from samples import Project, said

import shardfit

SECRET = "hunter2-of-the-store"


def last_run(api):
    return search(api, "flow_runs", sort="START_TIME_DESC", limit=1)[0]


def test_a_tasks_name_stays_text_in_the_artifacts(prefect_url, tmp_path):
    project, name = Project(tmp_path), "![x](http://127.0.0.1:1) <b>|a_b"
    project.add_rows(300)
    job = shardfit.load_config(project.config, ["tracking.artifacts=true", "name=My Model"]).model_dump()
    shardfit.retrain(job | {"tasks": {name: job["tasks"]["main"]}})
    run = last_run(prefect_url)
    shown = {key.rpartition("-")[2]: data for key, data in artifacts_of(prefect_url, run).items()}
    escaped = r"\!\[x\](http\://127.0.0.1\:1) \<b\>\|a_b"
    assert run["name"] == "My Model: promoted version 1"
    assert f"| {escaped} | accuracy |" in shown["decision"] and json.loads(shown["metrics"])[0]["task"] == escaped


def test_a_block_gives_the_store_its_credentials_and_shows_them_nowhere(prefect_url, bucket, tmp_path):
    Secret(value={"AWS_ACCESS_KEY_ID": "from-the-block", "AWS_SECRET_ACCESS_KEY": SECRET}).save("store-keys")
    project, signed = Project(tmp_path), set()
    project.add_rows(300)
    with pytest.MonkeyPatch.context() as patch:
        sign = SigV4Auth.add_auth
        patch.setattr(SigV4Auth, "add_auth", lambda *a: signed.add(a[0].credentials.secret_key) or sign(*a))
        result = project.retrain(f"store={bucket}", "credentials=store-keys", "tracking={artifacts: true}")
    assert (
        result.decision == "promoted" and signed == {SECRET} and os.environ["AWS_SECRET_ACCESS_KEY"] == "testing-secret"
    )

    run = last_run(prefect_url)
    s3 = fsspec.filesystem("s3", use_listings_cache=False)
    stored = s3.cat(s3.find(bucket))
    assert SECRET not in f"{run} {artifacts_of(prefect_url, run)} {said(project)} {stored}"
    assert len(shardfit.load(shardfit.load_config(project.config, [f"store={bucket}"])).tasks) == 1


def test_a_missing_or_misshapen_block_gets_one_message(prefect_url, tmp_path):
    Secret(value=SECRET).save("bare-key")
    with pytest.raises(shardfit.InputError, match="has no Secret block of that name"):
        Project(tmp_path).retrain("credentials=nothing")
    with pytest.raises(shardfit.InputError, match="holds no JSON object") as raised:
        Project(tmp_path).retrain("credentials=bare-key")
    assert SECRET not in str(raised.value) and raised.value.__suppress_context__
