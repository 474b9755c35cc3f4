# HTTP on port 8000 and gRPC on 9000, from one to four replicas of two GPUs each. It needs KubeRay 1.7 or newer.
# Set the image, which deploy/Dockerfile builds, and make the API key first:
#   kubectl create secret generic vattn --from-literal=api-key=KEY
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: vattn
spec:
  serveConfigV2: |
    grpc_options:
      port: 9000
      grpc_servicer_functions:
        - vattn.deploy.serve.add_grpc_services
    applications:
      - name: default
        import_path: vattn.deploy.serve:build
        args:
          model: NousResearch/Meta-Llama-3.1-8B-Instruct
          device: cuda
          # The replicas are the data parallelism. rayservice-multinode.yaml has a model that needs several pods, and
          # rayservice-prefill.yaml has prefill apart from decode.
          tensor_parallel_size: 2
          min_replicas: 1
          max_replicas: 4
        deployments:
          # At most one replica runs on a GPU pod, so that Ray adds a pod for each new replica.
          - name: Engine
            max_replicas_per_node: 1
            ray_actor_options: { num_cpus: 2 }
          - name: Gateway
            num_replicas: 2
  serveService:
    metadata:
      name: vattn
    spec:
      ports:
        - { name: serve, port: 8000 }
        - { name: serve-grpc, port: 9000, appProtocol: kubernetes.io/h2c }
  rayClusterConfig:
    rayVersion: "2.61.0" # the version of Ray in the image
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/vattn:latest
              # KubeRay gives the service only those ports of this container that are named `serve` or `serve-*`.
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
                - { name: serve-grpc, containerPort: 9000 }
              env: &env
                - name: VATTN_API_KEY
                  valueFrom:
                    secretKeyRef: { name: vattn, key: api-key }
              resources:
                requests: { cpu: "4", memory: 8Gi }
                limits: { memory: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          num-cpus: "8"
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/vattn:latest
                env: *env
                resources:
                  requests: { cpu: "8", memory: 64Gi }
                  limits: { memory: 64Gi, nvidia.com/gpu: 2 }
