# A cluster for the Dask Kubernetes operator. These manifests have not been tried.
#
# Build an image that has shardfit[s3], and name it in place of shardfit:latest. The Secret store-keys holds
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. A flow in the same namespace then sets
#   compute: {address: "tcp://shardfit-scheduler:8786"}
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: shardfit
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: shardfit:latest
          args: [dask, scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786}
            - {name: http-dashboard, containerPort: 8787}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: shardfit
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: shardfit:latest
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, "0"]
          env:
            - {name: MALLOC_TRIM_THRESHOLD_, value: "1073741824"}
            - {name: MALLOC_MMAP_THRESHOLD_, value: "33554432"}
            - {name: DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED, value: "False"}
          envFrom:
            - secretRef: {name: store-keys}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
---
# Workers for compute.device: cuda; auto uses only CPUs. The image needs a CUDA build of PyTorch.
apiVersion: kubernetes.dask.org/v1
kind: DaskWorkerGroup
metadata:
  name: shardfit-gpu
spec:
  cluster: shardfit
  worker:
    replicas: 2
    spec:
      containers:
        - name: worker
          image: shardfit:latest
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, "0", --resources, GPU=1]
          env:
            - {name: MALLOC_TRIM_THRESHOLD_, value: "1073741824"}
            - {name: DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED, value: "False"}
          envFrom:
            - secretRef: {name: store-keys}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
