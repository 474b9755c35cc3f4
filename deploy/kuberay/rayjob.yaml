# A batch job on a Ray cluster of its own, with two engines of one GPU each. It needs KubeRay 1.6 or newer.
# Set the image, which deploy/Dockerfile builds, and put requests.jsonl on a volume claim named vattn-data.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vattn-batch
spec:
  entrypoint: >-
    vattn batch HuggingFaceTB/SmolLM2-135M-Instruct -i /data/requests.jsonl -o /data/answers.jsonl
    --data-parallel-size 2 --device cuda
  backoffLimit: 3 # each retry gets a new cluster, and resumes from the output
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0" # the version of Ray in the image
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the job's process runs here, and reads and writes the files
      template:
        spec:
          securityContext:
            fsGroup: 1000 # lets the image's user write to the volume
          containers:
            - name: ray-head
              image: registry.example.com/vattn:latest
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { memory: 8Gi }
              volumeMounts:
                - { name: data, mountPath: /data }
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: vattn-data
    workerGroupSpecs:
      - groupName: gpu
        # replicas times nvidia.com/gpu must be the product of the data-, tensor- and pipeline-parallel sizes.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "4"
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/vattn:latest
                resources:
                  requests: { cpu: "4", memory: 32Gi }
                  limits: { memory: 32Gi, nvidia.com/gpu: 1 }
