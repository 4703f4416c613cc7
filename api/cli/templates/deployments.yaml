# Deployments of shardfit's flows. With PREFECT_API_URL set, run these in this folder:
#
$commands
#
$steps
deployments:
  - name: $name
    entrypoint: shardfit.flows.train.train
    parameters:
      config: $config
    work_pool:
      name: shardfit$for_training

  - name: $name
    entrypoint: shardfit.flows.tune.tune
    # To run it, the worker needs shardfit's tune extra.
    parameters:
      config: $config
    work_pool:
      name: shardfit$for_training

  - name: $name
    entrypoint: shardfit.flows.retrain.retrain
    parameters:
      config: $config
    # Runs take turns by a lease in the store, and those that then find nothing new are skipped.
    # schedules:
    #   - cron: "0 2 * * *"
    #     timezone: UTC
    work_pool:
      name: shardfit$for_training

  - name: $name
    entrypoint: shardfit.flows.predict.predict
    parameters:
      model: $config
      task: $task
      # Name the files to score here, or for one run with --param data=GLOB.
      data: $data
      into: $into
    # Scoring holds no lease, so this keeps two runs from writing into one folder.
    concurrency_limit: 1
    work_pool:
      name: shardfit$for_scoring
