"""H2O's Deep Learning with the same layers, and otherwise its own defaults: it has neither Adam nor real batches."""

import time

from peers.isolation import require_loopback_alone
from peers.trial import Epoch, Trial


def main(trial: Trial) -> None:
    require_loopback_alone()
    import h2o
    from h2o.estimators import H2ODeepLearningEstimator

    folders = {"log_dir": trial.results, "ice_root": trial.results}
    h2o.init(ip="127.0.0.1", nthreads=2, max_mem_size="4G", enable_assertions=False, **folders)
    try:
        train, test = (h2o.import_file(f"{trial.data}/{split}.parquet") for split in ("train", "test"))
        for frame in (train, test):
            frame["label"] = frame["label"].asfactor()
        # Scoring in between would only cost it time.
        model = H2ODeepLearningEstimator(
            hidden=[512, 512], epochs=trial.epochs, seed=trial.seed, score_training_samples=100, score_interval=1e6
        )
        started = time.time()
        model.train(y="label", training_frame=train)
        rate = model.scoring_history()["samples"].iloc[-1] / (time.time() - started)
        accuracy = (model.predict(test)["predict"] == test["label"]).mean()[0]
        trial.report(0, started, [Epoch(time.time(), rate, accuracy)])
    finally:
        h2o.cluster().shutdown()
