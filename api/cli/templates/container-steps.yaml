# Put your registry's address before the image's name. The store's credentials must reach the containers, as through
# the config's `credentials`.
build:
  - prefect_docker.deployments.steps.build_docker_image:
      id: image
      requires: prefect-docker
      image_name: $image
      dockerfile: Dockerfile
push:
  - prefect_docker.deployments.steps.push_docker_image:
      requires: prefect-docker
      image_name: "{{ image.image_name }}"
      tag: "{{ image.tag }}"
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /project
