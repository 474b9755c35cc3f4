# One replica of a mixture of experts on two pods of eight GPUs: a pipeline stage on each pod, and whole experts on each
# GPU. HTTP is on port 8000 and gRPC on 9000. It needs KubeRay 1.7 or newer.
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
          model: deepseek-ai/DeepSeek-V3
          device: cuda
          tensor_parallel_size: 8 # the GPUs of one pod
          pipeline_parallel_size: 2 # the pods of one replica
          enable_expert_parallel: true
          num_replicas: 1
        deployments:
          - name: Engine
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
        # num_replicas times pipeline_parallel_size
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "32"
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/vattn:latest
                env: *env
                resources:
                  requests: { cpu: "32", memory: 512Gi }
                  limits: { memory: 512Gi, nvidia.com/gpu: 8 }
