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
