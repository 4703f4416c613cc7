# Deployments of shardfit's flows. With PREFECT_API_URL set, run these in this folder:
#
#   prefect work-pool create shardfit --type process
#   prefect deploy --all
#   prefect worker start --pool shardfit --limit 3
#   prefect deployment run retrain/flats-sold
#
# The worker needs shardfit installed, and this folder at the same path. For a worker on another machine, replace
# the two steps below with one that fetches the project, such as prefect.deployments.steps.git_clone.
build:
  - prefect.deployments.steps.run_shell_script:
      id: project
      script: pwd
      stream_output: false
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ project.stdout }}"

deployments:
  - name: flats-sold
    entrypoint: shardfit.flows.train.train
    parameters:
      config: configs/examples/classification.yaml
    work_pool:
      name: shardfit

  - name: flats-sold
    entrypoint: shardfit.flows.tune.tune
    # To run it, the worker needs shardfit's tune extra.
    parameters:
      config: configs/examples/classification.yaml
    work_pool:
      name: shardfit

  - name: flats-sold
    entrypoint: shardfit.flows.retrain.retrain
    parameters:
      config: configs/examples/classification.yaml
    # Runs take turns by a lease in the store, and those that then find nothing new are skipped.
    # schedules:
    #   - cron: "0 2 * * *"
    #     timezone: UTC
    work_pool:
      name: shardfit

  - name: flats-sold
    entrypoint: shardfit.flows.predict.predict
    parameters:
      model: configs/examples/classification.yaml
      task: sold
      # Name the files to score here, or for one run with --param data=GLOB.
      data: [configs/examples/flats.csv]
      into: predictions
    # Scoring holds no lease, so this keeps two runs from writing into one folder.
    concurrency_limit: 1
    work_pool:
      name: shardfit
